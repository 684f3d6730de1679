"""The benchmarks compare equal work, and count it correctly."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import tree_setup as setup
from tests.support.trees import relative_error, take_gradient
from treegym_trainer.tree import TreeRunner


@pytest.mark.parametrize(
    ("baseline", "tree"),
    [
        (setup.one_at_a_time, setup.multi_turn(8, 3, 3, 4)),
        (setup.padded, setup.unshared(3, 10)),
        (setup.packed, setup.unshared(3, 10)),
    ],
)
def test_each_baseline_computes_the_trees_gradient(baseline, tree):
    model = setup.random_model(setup.TINY)
    setup.tree_step(TreeRunner(model), tree)
    gradient = take_gradient(model)
    baseline(model, torch.float32, setup.rows_of(tree))
    assert relative_error(take_gradient(model), gradient) < 1e-5


def test_the_flop_count_agrees_with_torchs():
    model, rows = setup.random_model(setup.TINY), setup.rows_of(setup.fan(200, 1, 56))
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        setup.one_at_a_time(model, torch.float32, rows)
    masked = 6 * 2 * 64 * 2 * (256 * 255 // 2)  # eager attention computes these pairs too
    assert setup.row_flops(model.config, rows) == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
