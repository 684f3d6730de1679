"""The prefix cache's index, against a dictionary of whole prefixes."""

import random

import numpy as np
import pytest

from treegym_trainer.sampling.builtin.prefixes import ROOT, PrefixTrie


@pytest.mark.parametrize("seed", range(5))
def test_a_slot_is_found_only_under_the_prefix_that_it_holds(seed):
    rng, trie = random.Random(seed), PrefixTrie(64)
    holds, running, known = {}, [], [[]]
    for _ in range(300):
        parent = rng.choice(known[-12:])
        tokens = (parent[: rng.randint(0, len(parent))] + rng.choices(range(3), k=rng.randint(1, 8)))[:15]
        known.append(tokens)
        prefixes = [tuple(tokens[: end + 1]) for end in range(len(tokens))]
        prompt = np.array(tokens[: rng.randint(0, len(tokens))], np.int64)

        path = trie.follow(ROOT, prompt)
        assert [holds[slot] for slot in path] == prefixes[: len(path)]
        trie.pin(path)
        if len(path) < len(prompt):
            trie.pin(new := trie.grow(int(path[-1]) if len(path) else ROOT, prompt[len(path) :]))
            path = np.concatenate([path, new])
        for token in tokens[len(prompt) :]:
            path = np.append(path, trie.step(int(path[-1]) if len(path) else ROOT, token))
        holds.update(zip(path.tolist(), prefixes, strict=True))
        running.append((tokens, path))

        for pinned_tokens, pinned_path in running:
            assert trie.follow(ROOT, np.array(pinned_tokens)).tolist() == pinned_path.tolist()
        assert trie.pinned == len({slot for _, pinned_path in running for slot in pinned_path})
        assert len(trie) <= 64
        if len(running) > 3:
            trie.unpin(running.pop(rng.randrange(4))[1])


def test_a_long_episode_is_looked_up_without_visiting_its_tokens(monkeypatch):
    trie, tokens = PrefixTrie(30_000), np.arange(20_000)
    tip = ROOT
    for turn in np.split(tokens, 40):
        trie.pin(slots := trie.grow(tip, turn[:-5]))
        tip = int(slots[-1])
        for token in turn[-5:].tolist():
            tip = trie.step(tip, token)
    visits, real = [], trie._child
    monkeypatch.setattr(trie, "_child", lambda *args: visits.append(args) or real(*args))
    assert len(trie.follow(ROOT, tokens)) == 20_000
    assert len(visits) == 1
