import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treegym.errors import UserError
from treegym.models.trace import TokenPath
from treegym_trainer.tree import TokenTree, split
from treegym_trainer.tree.layout import Layout
from treegym_trainer.tree.schedule import plan_chunks, schedules

forests = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9), max_size=14)


def prefixes(sequences):
    return {tuple(sequence[:length]) for sequence in sequences for length in range(1, len(sequence) + 1)}


def path_to(layout, place):
    return [k for k in range(place + 1) if layout.ends[k] > place]


def layout_of(sequences):
    return Layout([np.array(sequence) for sequence in sequences])


def fan(prompt, branches, length, first=0):
    return [[first] * prompt + [branch + 1] * length for branch in range(branches)]


@given(forests, st.randoms())
def test_each_trained_token_is_predicted_from_exactly_its_own_prefix(sequences, rng):
    starts = [rng.randint(1, len(sequence)) for sequence in sequences]
    tree = TokenTree(sequences, starts)
    layout, sources, labels = tree.work
    expected = [s[: i + 1] for s, start in zip(sequences, starts, strict=True) for i in range(start, len(s))]
    found = [[*layout.tokens[path_to(layout, s)], label] for s, label in zip(sources, labels, strict=True)]
    assert found == expected
    assert len(layout) == len(prefixes([prefix[:-1] for prefix in expected]))
    assert list(layout.positions) == [len(path_to(layout, place)) - 1 for place in range(len(layout))]
    assert (tree.raw_tokens, tree.tree_tokens) == (sum(map(len, sequences)), len(prefixes(sequences)))


def as_paths(sequences, rng):
    """Each sequence cut into links at random. Some links are shared, and some only hold equal tokens."""
    known = {(): None}
    for sequence in sequences:
        stop = rng.choice([n for n in range(len(sequence) + 1) if tuple(sequence[:n]) in known])
        path = known[tuple(sequence[:stop])]
        while path is None or stop < len(sequence):
            start, stop = stop, rng.randint(stop, len(sequence))
            path = known[tuple(sequence[:stop])] = TokenPath(sequence[start:stop], path)
        yield path


def described(tree):
    layout, sources, labels = tree.work
    arrays = [layout.tokens, layout.positions, layout.ends, sources, labels, *tree.sequences]
    return [a.tolist() for a in arrays], tree.counts, tree.tree_tokens, tree.longest, tree.largest_id


@given(forests, st.randoms())
def test_linked_sequences_and_packed_parts_give_the_tree_of_the_plain_lists(sequences, rng):
    starts = [rng.randint(1, len(sequence)) for sequence in sequences]
    tree = TokenTree(as_paths(sequences, rng), starts)
    assert [sequence.tolist() for sequence in tree.sequences] == sequences
    assert tree.largest_id == max(map(max, sequences), default=0)
    assert described(tree) == described(TokenTree(sequences, starts))
    own = rng.sample(range(len(sequences)), len(sequences) // 2)
    part, arrays = TokenTree([sequences[i] for i in own], [starts[i] for i in own]), tree.pack(own)
    assert described(TokenTree.unpack(arrays)) == described(part)
    assert len(arrays[0]) == part.tree_tokens


def test_the_memory_of_linked_turns_follows_their_distinct_tokens():
    turns, path = [], None
    for turn in range(400):
        turns.append(path := TokenPath([turn] * 100, path))
    tracemalloc.start()
    tree = TokenTree(turns, [len(turn) - 50 for turn in turns])
    assert (len(tree.work.layout), tree.raw_tokens) == (39_999, 8_020_000)
    assert len(split(turns, tree.starts, 4)) == 4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * tree.tree_tokens


def test_a_tree_a_thousand_branches_deep_needs_no_recursion():
    tree = TokenTree([[1] * depth + [2, 3] for depth in range(1, 1100)])
    assert len(tree.work.layout) == 2 * 1099


def test_arrays_tensors_and_tuples_are_sequences():
    assert TokenTree([np.array([1, 2], np.int32), torch.tensor([1, 2]), (1, 3)]).tree_tokens == 3
    assert TokenTree(torch.tensor([[1, 2], [1, 3]])).tree_tokens == 3


@pytest.mark.parametrize(
    ("sequences", "starts", "message"),
    [
        ("hello", None, "lists of token ids"),
        (None, None, "lists of token ids"),
        ([1, 2, 3], None, "Sequence 0 is not a list"),
        (["hello"], None, "Sequence 0 is not a list"),
        ([[1], [1.5]], None, "Sequence 1 is not a list"),
        ([[1], []], None, "Sequence 1 is empty"),
        ([[1, -100]], None, "negative token id -100"),
        ([[1, 2]], [0], "from 1"),
        ([[1, 2]], [3], "to 2"),
        ([[1, 2]], [1, 1], "1 sequences and 2 starts"),
    ],
)
def test_bad_sequences_are_named(sequences, starts, message):
    with pytest.raises(UserError, match=message):
        TokenTree(sequences, starts)


def most_held(steps):
    held, most = [], 0
    for opens, chunk in steps:
        if opens:
            held.append(chunk.stop - chunk.start if chunk else 0)
            most = max(most, sum(held))
        else:
            held.pop()
    return most


@given(st.lists(forests, min_size=1, max_size=3), st.integers(1, 20))
def test_padded_schedules_agree_and_keep_every_ancestor_open(ranks, budget):
    layouts = [layout_of(sequences) for sequences in ranks]
    padded = schedules([plan_chunks(layout.ends, budget) for layout in layouts])
    assert len({tuple(step.opens for step in steps) for steps in padded}) == 1
    for layout, steps in zip(layouts, padded, strict=True):
        stack, done = [], []
        for opens, chunk in steps:
            if not opens:
                assert stack.pop() == chunk
                continue
            stack.append(chunk)
            if chunk is not None:
                assert 0 < chunk.stop - chunk.start <= budget
                done += range(chunk.start, chunk.stop)
                live = {k for c in stack if c for k in range(c.start, c.stop)}
                assert all(live >= set(path_to(layout, k)) for k in range(chunk.start, chunk.stop))
        assert not stack
        assert done == list(range(len(layout)))
    alone = [most_held(schedules([plan_chunks(layout.ends, budget)])[0]) for layout in layouts]
    assert max(map(most_held, padded)) == max(alone)


def test_a_tree_within_the_budget_is_one_pass_and_small_trees_are_packed():
    assert len(plan_chunks(layout_of(fan(1024, 8, 96)).ends, 2048)) == 1
    small = [sequence for first in range(40) for sequence in fan(60, 4, 10, first)]
    assert [chunk.stop for chunk in plan_chunks(layout_of(small).ends, 2000)] == [2000, 4000]


def test_the_tokens_held_follow_the_longest_path_and_not_the_tree():
    wide = layout_of(fan(1024, 800, 96))
    assert most_held(schedules([plan_chunks(wide.ends, 2048)])[0]) <= 2048
    comb = layout_of([[0] * 10 * turn + [reply] * 50 for turn in range(1, 100) for reply in range(1, 9)])
    assert len(comb) > 40_000
    assert most_held(schedules([plan_chunks(comb.ends, 512)])[0]) <= 1040 + 512


def test_padding_fills_a_waiting_ranks_slots_with_its_own_work():
    plans = [plan_chunks(layout_of(s).ends, 100) for s in (fan(100, 4, 50), fan(0, 5, 75))]
    assert [len(plan) for plan in plans] == [5, 5]
    assert all(chunk for steps in schedules(plans) for _, chunk in steps)


def test_a_waiting_rank_does_not_pile_up_leaves_beside_a_deep_walk():
    comb = [[0] * 20 * turn + [reply] * 40 for turn in range(1, 20) for reply in (1, 2)]
    plans = [plan_chunks(layout_of(s).ends, 100) for s in (comb, fan(0, 40, 100))]
    deep, flat = map(most_held, schedules(plans))
    assert 100 < flat <= deep <= 420 + 100


@given(forests, st.integers(1, 5))
def test_a_split_gives_each_sequence_to_one_rank(sequences, ranks):
    parts = split(sequences, [1] * len(sequences), ranks)
    assert len(parts) == ranks
    assert sorted(index for part in parts for index in part) == list(range(len(sequences)))


def test_a_split_keeps_groups_together_and_cuts_one_only_for_balance():
    def loads(sequences, ranks):
        parts = split(sequences, [1] * len(sequences), ranks)
        return [TokenTree([sequences[index] for index in part]).tree_tokens for part in parts]

    groups = [fan(100, 8, 10, first) for first in range(4)]
    assert loads([group[i] for i in range(8) for group in groups], 2) == [360, 360]
    assert loads(fan(100, 8, 50), 2) == [300, 300]
    assert max(loads(fan(10, 30, 50) + fan(200, 2, 5, 9), 3)) == 610
