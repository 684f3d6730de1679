from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from treegym_trainer.data.task_order import Pool, TaskOrder


def test_every_pass_holds_each_task_once_in_a_new_order():
    drawn = TaskOrder([Pool(range(20))], "0").take(0, 40)
    assert sorted(drawn[:20]) == sorted(drawn[20:]) == list(range(20))
    assert drawn[:20] != drawn[20:]
    assert drawn != TaskOrder([Pool(range(20))], "1").take(0, 40)


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(1, 9), st.integers(0, 10**6))
def test_batches_from_any_start_add_up_to_the_weights(weights, batch, start):
    pools = [Pool([(pool, item) for item in range(3)], weight) for pool, weight in enumerate(weights)]
    batches = [TaskOrder(pools, "0").take(start + step * batch, batch) for step in range(20)]
    assert {len(tasks) for tasks in batches} == {batch}
    drawn = [task for tasks in batches for task in tasks]
    assert sorted(drawn) == sorted(TaskOrder(pools, "0").take(start, 20 * batch))
    counts = Counter(pool for pool, _ in drawn)
    for pool, weight in enumerate(weights):
        assert abs(counts[pool] - len(drawn) * weight / sum(weights)) <= len(weights)
