"""`tree.json`: a step's token tree, cut down to what the report can draw."""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from treegym.trainer_api import TokenPath
from treegym_trainer.algorithms.scoring import Sample
from treegym_trainer.tree.radix import Edge, RadixTree

_SEGMENTS = 600
_TOKENS_SHOWN = 48


def draw_tree(step: int, samples: Sequence[Sample], tokenizer: Any) -> dict[str, Any]:
    """Segments end at a branch and at both ends of a reply, so each is trained as a whole or not at all."""
    paths = []
    for sample in samples:
        prompt = TokenPath.of(sample.trace.prompt)
        paths += [prompt, TokenPath(sample.trace.completion, prompt)]
    tree = RadixTree(paths)
    ends, advantages = set(tree.last), defaultdict[Edge, list[float]](list)
    for sample, last in zip(samples, tree.last[1::2], strict=True):
        for edge in last.since(len(sample.trace.prompt)):
            advantages[edge].append(sample.advantage)

    segments: list[dict[str, Any]] = []
    queue = deque([(-1, tree.root)])  # breadth first, so that the cut takes the deepest branches
    while queue and len(segments) < _SEGMENTS:
        parent, above = queue.popleft()
        for edge in above.children.values():
            while len(edge.children) == 1 and edge not in ends:
                (edge,) = edge.children.values()
            length, trained = edge.stop - above.stop, advantages.get(edge)
            segments.append(
                {
                    "parent": parent,
                    "tokens": length,
                    "trained": length if trained else 0,
                    "advantage": fmean(trained) if trained else None,
                    "text": tokenizer.decode(edge.tokens(above.stop)[:_TOKENS_SHOWN].tolist())[:200],
                }
            )
            queue.append((len(segments) - 1, edge))
    return {
        "format_version": 1,
        "step": step,
        "raw_tokens": sum(map(len, paths[1::2])),
        "tree_tokens": sum(edge.stop - edge.start for edge in tree.edges()),
        "segments": segments,
    }
