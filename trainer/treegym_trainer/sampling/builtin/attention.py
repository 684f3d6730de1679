"""Plugs the sampler's KV cache into transformers' attention interface.

The model sees one flat row of new tokens with their positions, and no cache of its own. Each attention layer
hands its queries, keys and values to a function of ours, which stores the keys and values and reads those of
each token's ancestors. `gathered.py` has that function for CPUs, and `paged.py` for GPUs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from treegym_trainer.errors import lacks_memory
from treegym_trainer.models.support import Unsupported
from treegym_trainer.sampling.builtin.attention_plan import Run
from treegym_trainer.sampling.builtin.state_pool import StatePool

NAME = "treegym_sampler"
MOST_SEQUENCES = 256


class Options(NamedTuple):
    """How one layer attends."""

    window: int | None
    scale: float
    softcap: float | None
    sinks: Tensor | None


Attend = Callable[[int, Tensor, Tensor, Options], Tensor]
"""Takes the number of the attention call, queries [rows, heads, size], and keys and values side by side
[rows, key heads, key size + value size]. Returns [rows, heads, value size]."""


class Store:
    """Keys and values by slot: one [slots, heads, key size + value size] tensor for each attention call."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[Tensor] = []
        self._scratch: Tensor | None = None

    @property
    def bytes_per_slot(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)

    def write(self, index: int, slots: Tensor, entries: Tensor) -> Tensor:
        if index == len(self.layers):
            self.layers.append(entries.new_empty(self.capacity, *entries.shape[1:]))
        return self.layers[index].index_copy_(0, slots, entries)

    def read(self, layer: Tensor, slots: Tensor | slice) -> Tensor:
        """The result lasts until the next read. Fresh memory each time would cost more than the copy."""
        if isinstance(slots, slice):
            return layer[slots]
        size = len(slots) * layer.stride(0)
        if self._scratch is None or len(self._scratch) < size:
            self._scratch = layer.new_empty(2 * size)
        return torch.index_select(layer, 0, slots, out=self._scratch[:size].view(-1, *layer.shape[1:]))


@dataclass(frozen=True)
class _Reach:
    """Stands in for a mask, and tells a layer how far back it sees."""

    window: int | None


class KVCache(Protocol):
    """Keys and values by slot, and the forward passes that write and read them."""

    store: Store
    states: StatePool | None
    most_tokens: int
    """Prompt tokens in one pass. A longer prompt takes several, while other sequences go on decoding."""

    def logits(self, tokens: list[int], runs: list[Run], rows: list[int]) -> Tensor:
        """Run the model on `tokens`. Returns [len(rows), vocabulary], which lasts until the next call."""

    def forget(self, lane: int) -> None:
        """The lane has passed to another sequence."""

    def release(self) -> None:
        """Free the memory. The next pass allocates it again."""


def reason(error: Exception) -> str:
    """Why a fast path failed, in a few words. Running out of memory is not its fault, and is raised."""
    if lacks_memory(error):
        raise error
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:160].rstrip(".")


_current: ContextVar[tuple[Attend, Iterator[int], torch.dtype]] = ContextVar("attend")


def run_model(
    model: Any,
    attend: Attend,
    tokens: Tensor,
    positions: Tensor,
    rows: Tensor | int,
    mixers: AbstractContextManager[None] | None = None,
) -> Tensor:
    """The logits at `rows` of a flat batch, or with 0 at all of them. `mixers` is `StatePool.advancing`."""
    # Given no mask, transformers reads the positions back to the host to look for packed sequences. For
    # mixers it reads a mask back to look for padding, if that has two dimensions.
    mask = torch.ones_like(tokens if mixers else tokens[None], dtype=torch.bool)
    previous = _current.set((attend, count(), model.get_input_embeddings().weight.dtype))
    try:
        with mixers or nullcontext():
            return model(
                input_ids=tokens[None],
                position_ids=positions[None],
                attention_mask=mask,
                logits_to_keep=rows,
                use_cache=False,
            ).logits[0]
    finally:
        _current.reset(previous)


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Reach) or options.get("position_bias") is not None:
        raise Unsupported("it builds its own attention mask")
    attend, calls, dtype = _current.get()
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    how = Options(attention_mask.window, scale, options.get("softcap"), options.get("s_aux"))
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    query, key, value = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))
    device = query.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        output = attend(next(calls), query, torch.cat((key, value), -1), how)
    return output[None], None


def _mask(*_: Any, local_size: int | None = None, **options: Any) -> _Reach:
    if options.get("use_vmap"):
        raise Unsupported("its attention mask is not plainly causal")
    return _Reach(local_size)


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, _mask)
