"""The token tree: sequences, which of their tokens are trained, and what they share.

Results come in the *flat order*: the trained tokens of sequence 0, then those of sequence 1, and so on.
"""

import operator
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treegym.errors import UserError
from treegym_trainer.tree.layout import Ints, Layout, joined, sort_by_prefix


class Work(NamedTuple):
    """What the model must compute. `sources` and `labels` are in the flat order."""

    layout: Layout
    sources: Ints  # the place in `layout` whose output predicts each trained token
    labels: Ints


class TokenTree:
    """Sequences of token ids. Sequence i is trained from index `starts[i]` (by default 1) to its end."""

    def __init__(
        self, sequences: Iterable[Sequence[int] | np.ndarray], starts: Iterable[int] | None = None
    ) -> None:
        if isinstance(sequences, str) or not isinstance(sequences, Iterable):
            raise UserError(f"Expected lists of token ids, such as [[1, 2, 3]], not {sequences!r:.40}.")
        self.sequences = [_token_ids(number, sequence) for number, sequence in enumerate(sequences)]
        self.starts = [1] * len(self.sequences) if starts is None else list(map(operator.index, starts))
        if len(self.starts) != len(self.sequences):
            raise UserError(
                f"There are {len(self.sequences)} sequences and {len(self.starts)} starts. Give one for each."
            )
        self.counts = []  # of each sequence's trained tokens
        for number, (sequence, start) in enumerate(zip(self.sequences, self.starts, strict=True)):
            if not 1 <= start <= len(sequence):
                raise UserError(
                    f"Sequence {number} has its first trained token at {start}. "
                    f"Give an index from 1 (nothing predicts token 0) to {len(sequence)} (train nothing)."
                )
            self.counts.append(len(sequence) - start)
        self.raw_tokens = sum(map(len, self.sequences))
        self.trained_tokens = sum(self.counts)
        self.longest = max(map(len, self.sequences), default=0)
        self.largest_id = max((int(sequence.max()) for sequence in self.sequences), default=0)

    @cached_property
    def tree_tokens(self) -> int:
        """How many tokens are left when each shared one counts once."""
        return self.raw_tokens - sum(sort_by_prefix(self.sequences)[1])

    @cached_property
    def work(self) -> Work:
        # A sequence's last token predicts nothing, so replies of one token cost no more than their prompt.
        trained = [(s, start) for s, start in zip(self.sequences, self.starts, strict=True) if start < len(s)]
        layout = Layout([sequence[:-1] for sequence, _ in trained])
        sources = joined([layout.path(number, start - 1) for number, (_, start) in enumerate(trained)])
        return Work(layout, sources, joined([sequence[start:] for sequence, start in trained]))


def _token_ids(number: int, sequence: Any) -> Ints:
    try:
        if isinstance(sequence, np.ndarray) and sequence.ndim == 1 and sequence.dtype.kind == "i":
            ids = sequence.astype(np.int64)
        else:
            values = sequence.tolist() if hasattr(sequence, "tolist") else sequence
            if isinstance(values, str | bytes | dict | set):
                raise TypeError
            ids = np.frombuffer(array("q", values), np.int64)
    except (TypeError, OverflowError):
        raise UserError(
            f"Sequence {number} is not a list of integer token ids: {sequence!r:.40}. "
            "Pass one list for each sequence, such as [[1, 2, 3], [1, 2, 4]]."
        ) from None
    if not len(ids):
        raise UserError(f"Sequence {number} is empty. Give each sequence at least one token.")
    if ids.min() < 0:
        raise UserError(f"Sequence {number} holds the negative token id {ids.min()}. Leave padding out.")
    return ids
