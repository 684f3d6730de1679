"""Which keys each query of one pass may see, in arrays as long as the keys and never as a square mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from treegym_trainer.tree.layout import Ints

Positions = TypeVar("Positions", Ints, Tensor)


class Span(NamedTuple):
    """A limit on how far a layer looks back: a sliding window, or fixed blocks of positions."""

    size: int
    sliding: bool

    def first(self, positions: Positions) -> Positions:
        """The lowest position that a query at each of `positions` sees."""
        return positions - (self.size - 1) if self.sliding else positions - positions % self.size


class Rule(NamedTuple):
    """How one layer attends."""

    scale: float
    span: Span | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # (heads,): a score for each head that takes weight and has no value


@dataclass(eq=False)
class Visibility:
    """The keys are `past` ancestors from earlier passes, then the queries' own tokens.

    Query q sees key k when `k - past <= q < ends[k]`, and the layer's span allows it.
    """

    past: int
    ends: Ints
    positions: Ints
    device: torch.device
    _plans: dict[Any, Any] = field(default_factory=dict)

    @property
    def queries(self) -> int:
        return len(self.ends) - self.past

    def planned(self, plan: Callable[..., Any], *arguments: Any) -> Any:
        """`plan(self, *arguments)`, worked out by the first layer that asks and shared with the others."""
        if (plan, arguments) not in self._plans:
            self._plans[plan, arguments] = plan(self, *arguments)
        return self._plans[plan, arguments]

    def tensors(self) -> tuple[Tensor, Tensor]:
        """`ends` and `positions` on the device."""
        return torch.from_numpy(self.ends).to(self.device), torch.from_numpy(self.positions).to(self.device)

    def tile(self, rows: slice, columns: slice, span: Span | None) -> Tensor:
        """The mask of some queries (rows) against some keys (columns)."""
        ends, positions = self.planned(Visibility.tensors)
        query = torch.arange(rows.start, rows.stop, device=self.device)[:, None]
        key = torch.arange(columns.start, columns.stop, device=self.device)
        seen = (key - self.past <= query) & (query < ends[columns])
        return (
            seen if span is None else seen & (positions[columns] >= span.first(positions[self.past + query]))
        )


class Backend(Protocol):
    """Attention over a tree. Tensors are (tokens, heads, size); keys and values come in pieces, in order."""

    def __call__(
        self, query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
    ) -> Tensor: ...

    def __hash__(self) -> int: ...


def whole(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
