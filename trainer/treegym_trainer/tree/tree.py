"""The token tree: sequences, which of their tokens are trained, and what they share.

Results come in the *flat order*: the trained tokens of sequence 0, then those of sequence 1, and so on.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treegym.errors import UserError
from treegym_trainer.tree.layout import Layout
from treegym_trainer.tree.radix import Edge, Ints, Link, RadixTree, joined


class Work(NamedTuple):
    """What the model must compute. `sources` and `labels` are in the flat order."""

    layout: Layout
    sources: Ints  # the place in `layout` whose output predicts each trained token
    labels: Ints


class TokenTree:
    """Sequences of token ids, with each shared prefix stored once.

    Args:
        sequences: Lists, arrays or `TokenPath`s of token ids. `TokenPath`s cost only their new tokens.
        starts: Sequence i is trained from index `starts[i]` to its end. By default from index 1.

    Example:
        >>> tree = TokenTree([[1, 2, 3], [1, 2, 4, 5]], starts=[2, 2])
        >>> tree.raw_tokens, tree.tree_tokens, tree.trained_tokens
        (7, 5, 3)
    """

    PACKED_ARRAYS = 5

    def __init__(
        self, sequences: Iterable[Sequence[int] | np.ndarray | Link], starts: Iterable[int] | None = None
    ) -> None:
        if isinstance(sequences, str) or not isinstance(sequences, Iterable):
            raise UserError(f"Expected lists of token ids, such as [[1, 2, 3]], not {sequences!r:.40}.")
        self.radix = RadixTree(sequences)
        lengths = [edge.stop for edge in self.radix.last]
        if 0 in lengths:
            raise UserError(f"Sequence {lengths.index(0)} is empty. Give each sequence at least one token.")
        self.starts = [1] * len(lengths) if starts is None else list(map(operator.index, starts))
        if len(self.starts) != len(lengths):
            raise UserError(
                f"There are {len(lengths)} sequences and {len(self.starts)} starts. Give one for each."
            )
        self.counts = []  # of each sequence's trained tokens
        for number, (length, start) in enumerate(zip(lengths, self.starts, strict=True)):
            if not 1 <= start <= length:
                raise UserError(
                    f"Sequence {number} has its first trained token at {start}. "
                    f"Give an index from 1 (nothing predicts token 0) to {length} (train nothing)."
                )
            self.counts.append(length - start)
        self.raw_tokens = sum(lengths)
        self.trained_tokens = sum(self.counts)
        self.longest = max(lengths, default=0)
        self.largest_id = self.radix.largest_id

    @cached_property
    def sequences(self) -> list[Ints]:
        """Each sequence in full. This copies what they share, once for each."""
        return [edge.tokens() for edge in self.radix.last]

    @cached_property
    def tree_tokens(self) -> int:
        """How many tokens are left when each shared one counts once."""
        return sum(edge.stop - edge.start for edge in self.radix.edges())

    @cached_property
    def work(self) -> Work:
        # A sequence's last token predicts nothing, so replies of one token cost no more than their prompt.
        pairs = zip(self.radix.last, self.starts, strict=True)
        trained = [(edge, start) for edge, start in pairs if start < edge.stop]
        layout = Layout([Link(edge.ids[:-1], edge.parent) for edge, _ in trained])
        sources = joined([layout.path(number, start - 1) for number, (_, start) in enumerate(trained)])
        return Work(layout, sources, joined([edge.tokens(start) for edge, start in trained]))

    def pack(self, indices: Sequence[int]) -> list[Ints]:
        """The sequences at `indices` as flat arrays, which hold each of their distinct tokens once."""
        numbers: dict[Edge | None, int] = {None: -1}
        edges: list[Edge] = []
        for index in indices:
            new = []
            edge: Edge | None = self.radix.last[index]
            while edge is not None and edge not in numbers:
                new.append(edge)
                edge = edge.parent
            for edge in reversed(new):
                numbers[edge] = len(edges)
                edges.append(edge)
        columns = (
            [edge.stop - edge.start for edge in edges],
            [numbers[edge.parent] for edge in edges],
            [numbers[self.radix.last[index]] for index in indices],
            [self.starts[index] for index in indices],
        )
        return [joined([edge.ids for edge in edges]), *(np.array(column, np.int64) for column in columns)]

    @classmethod
    def unpack(cls, arrays: Sequence[Ints]) -> "TokenTree":
        """The tree of the sequences that `pack` was given."""
        tokens, lengths, parents, last, starts = arrays
        links: list[Link] = []
        for stop, length, parent in zip(lengths.cumsum(), lengths, parents, strict=True):
            links.append(Link(tokens[stop - length : stop], links[parent] if parent >= 0 else None))
        return cls([links[number] for number in last], starts)
