"""Tree attention as an implementation in transformers' attention interface, so no model's code is copied.

A model asks for its masks and its attention by the name in its config. Under our name it gets a `Span` (or
nothing) for a mask, and attention over the current `Pass`. Whatever else it asks for is refused.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from treegym_trainer.models.support import Unsupported
from treegym_trainer.tree.recurrent import Recurrence
from treegym_trainer.tree.shared import Shared
from treegym_trainer.tree.visibility import Backend, Rule, Span, Visibility

NAME = "treegym_tree"

# Arguments that models hand down to attention and that do not change its result.
_INERT = {"position_ids", "cache_position", "position_embeddings", "logits_to_keep"}


@dataclass(eq=False)
class Pass:
    """One forward call of the model."""

    seen: Visibility  # stands for the attention mask
    backend: Backend
    ancestors: Sequence[tuple["Pass", slice]] = ()  # the rows of earlier passes that make up `seen.past`
    shares: bool = False  # whether later passes will attend to this one
    changes: Sequence[tuple[object, str, object]] = ()  # attributes to set on the model while it runs
    shared: dict[nn.Module, tuple[Shared, Shared]] = field(default_factory=dict)
    recurrence: Recurrence | None = None  # in a model with recurrent or convolutional layers

    def all_shared(self) -> list[Shared]:
        states = self.recurrence.shared() if self.recurrence else []
        return [*(part for pair in self.shared.values() for part in pair), *states]

    def release(self) -> None:
        """Let go of the shared keys. They and the graph refer to each other, which Python cannot collect."""
        self.shares = False
        self.shared.clear()
        if self.recurrence:
            self.recurrence.release()

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if self.shares and layer not in self.shared:  # a checkpointed layer comes here twice
            self.shared[layer] = Shared(key), Shared(value)
        keys = [earlier.shared[layer][0].read(rows) for earlier, rows in self.ancestors]
        values = [earlier.shared[layer][1].read(rows) for earlier, rows in self.ancestors]
        return self.backend(query, [*keys, key], [*values, value], self.seen, rule)


current: ContextVar[Pass] = ContextVar("current")


def mix(mixer: nn.Module, hidden_states: Tensor, *others: Any, **more: Any) -> Any:
    """A mixer's `forward` during a pass. The other arguments are a cache and masks, which a tree has not."""
    recurrence = current.get().recurrence
    assert recurrence is not None
    return recurrence.mix(mixer, hidden_states)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    now = current.get()
    if not (attention_mask is None or isinstance(attention_mask, Span)):
        raise Unsupported("its attention has a bias, or a mask that is not causal, sliding or chunked")
    if unknown := [
        name for name, other in others.items() if isinstance(other, Tensor) and name not in _INERT
    ]:
        raise Unsupported(f"its attention also depends on {unknown[0]}")
    if dropout or any(tensor.shape[::2] != (1, now.seen.queries) for tensor in (query, key, value)):
        raise Unsupported("its attention is not over exactly the tokens it is given")
    device = query.device.type
    lowered = torch.is_autocast_enabled(device) and value.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if lowered else value.dtype
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    rule = Rule(query.shape[2] ** -0.5 if scaling is None else scaling, attention_mask, softcap, s_aux)
    with torch.autocast(device, enabled=False):
        return now.attend(module, query, key, value, rule).contiguous()[None], None


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, device: Any = "cpu", **others: Any
) -> Span | str | None:
    """Recognise the pattern that the model asks for, by trying it where the patterns differ.

    An unknown one is an error only if it reaches attention: some models make masks that they never use.
    """
    size = local_size or 2
    places = torch.tensor(
        [0, 1, size - 1, size, size + 1, 2 * size - 1, 2 * size, 5 * size + 1], device=device
    )
    zero, query = places[0], places[:, None]
    try:
        asked = mask_function(zero, zero, query, places)
    except IndexError:
        return "unknown"
    for span in (None, Span(size, sliding=True), Span(size, sliding=False)):
        if torch.equal(asked, (places <= query) & (places >= (span.first(query) if span else 0))):
            return span
    return "unknown"


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
