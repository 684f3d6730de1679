"""`tree.json`: a step's token tree, cut down to what the report can draw."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from treegym_trainer.algorithms.scoring import Sample
from treegym_trainer.tree import TokenTree

_SEGMENTS = 600
_TOKENS_SHOWN = 48


def draw_tree(step: int, samples: Sequence[Sample], tokenizer: Any) -> dict[str, Any]:
    sequences = [[*sample.trace.prompt, *sample.trace.completion] for sample in samples]
    segments: list[dict[str, Any]] = []
    # Breadth first, so that the cut takes the deepest branches: (parent, depth, the sequences below it).
    queue = deque([(-1, 0, list(range(len(samples))))])
    while queue and len(segments) < _SEGMENTS:
        parent, start, members = queue.popleft()
        branches = defaultdict(list)
        for member in members:
            if len(sequences[member]) > start:
                branches[sequences[member][start]].append(member)
        for branch in branches.values():
            stop = _end_of_segment([sequences[member] for member in branch], start)
            # Segments also end where a reply begins, so that each is trained as a whole or not at all.
            stop = min(stop, *(n if (n := len(samples[m].trace.prompt)) > start else stop for m in branch))
            advantages = [samples[m].advantage for m in branch if len(samples[m].trace.prompt) <= start]
            segments.append(
                {
                    "parent": parent,
                    "tokens": stop - start,
                    "trained": stop - start if advantages else 0,
                    "advantage": sum(advantages) / len(advantages) if advantages else None,
                    "text": tokenizer.decode(sequences[branch[0]][start : min(stop, start + _TOKENS_SHOWN)])[
                        :200
                    ],
                }
            )
            queue.append((len(segments) - 1, stop, branch))
    tree = TokenTree(sequences)
    sizes = {"raw_tokens": tree.raw_tokens, "tree_tokens": tree.tree_tokens}
    return {"format_version": 1, "step": step, **sizes, "segments": segments}


def _end_of_segment(sequences: list[list[int]], start: int) -> int:
    """Where the first of them ends or parts from the rest."""
    first, last = min(sequences), max(sequences)
    shortest = min(map(len, sequences))
    return next((place for place in range(start, shortest) if first[place] != last[place]), shortest)
