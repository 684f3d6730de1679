"""Attention over the prefix cache, plugged into transformers' attention interface.

The model sees one flat row of new tokens with their positions, and no cache. Each attention layer hands
its queries, keys and values to `Pass.attend`, which stores the keys and values and reads the ancestors'.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from treegym_trainer.sampling.builtin.attention_plan import Batch, Run, plan

NAME = "treegym_sampler"
_HIDDEN = -1e30  # finite, so that a query that sees none of a part's keys gets weight 0 there, not NaN


class Unsupported(Exception):
    """The model's attention is of a kind that this file cannot do exactly."""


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


@dataclass(frozen=True)
class _Kernel:
    """A `Batch` on the device."""

    parts: int
    rows: Tensor
    slots: Tensor | slice
    mask: Tensor | None


class Pass:
    """One forward pass over `runs`."""

    def __init__(self, store: Store, runs: list[Run], device: torch.device) -> None:
        self._store = store
        self._runs = runs
        self._device = device
        self._positions = np.concatenate([np.arange(len(r.path) - len(r.rows), len(r.path)) for r in runs])
        self._slots = self._tensor(np.concatenate([run.path[-len(run.rows) :] for run in runs]))
        self._plans: dict[tuple[int | None, int], tuple[list[_Kernel], Tensor, Tensor]] = {}
        self.calls = 0

    def logits(self, model: torch.nn.Module, tokens: list[int], rows: list[int]) -> Tensor:
        """[len(rows), vocabulary]"""
        previous = _current.set(self)
        try:
            return model(
                input_ids=torch.tensor([tokens], device=self._device),
                position_ids=self._tensor(self._positions)[None],
                logits_to_keep=torch.tensor(rows or [0], device=self._device),
                use_cache=False,
            ).logits[0, : len(rows)]
        finally:
            _current.reset(previous)

    def attend(
        self,
        query: Tensor,  # [rows, heads, size]
        entries: Tensor,  # [rows, key heads, key size + value size]
        window: int | None,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        layer = self._store.write(self.calls, self._slots, entries)
        self.calls += 1
        count, heads, size = query.shape
        groups, repeat = layer.shape[1], heads // layer.shape[1]
        kernels, places, absent = self._plan(window, repeat, query.dtype)
        outputs, totals = [], []
        for kernel in kernels:
            # Heads that share keys become further queries, so that the keys are read once for them all.
            q = query.index_select(0, kernel.rows).view(kernel.parts, -1, groups, repeat, size)
            q = q.transpose(1, 2).flatten(2, 3)
            kv = self._store.read(layer, kernel.slots).unflatten(0, (kernel.parts, -1)).transpose(1, 2)
            output, total = _attention(q, kv[..., :size], kv[..., size:], kernel.mask, scale, softcap)
            outputs.append(output.unflatten(2, (-1, repeat)).transpose(1, 2).flatten(2, 3).flatten(0, 1))
            totals.append(total.unflatten(2, (-1, repeat)).transpose(1, 2).reshape(-1, heads))
        output = torch.cat(outputs).index_select(0, places)
        if len(places) == count and sinks is None:
            return output
        total = torch.cat(totals).index_select(0, places).view(count, -1, heads) + absent
        weights = total.softmax(1)
        if sinks is not None:
            weights = weights * torch.sigmoid(total.logsumexp(1, keepdim=True) - sinks)
        return (output.unflatten(0, (count, -1)) * weights[..., None]).sum(1).to(query.dtype)

    def _plan(
        self, window: int | None, repeat: int, dtype: torch.dtype
    ) -> tuple[list[_Kernel], Tensor, Tensor]:
        if (window, repeat) not in self._plans:
            batches, places = plan(
                self._runs, self._positions, window, 1 if self._device.type == "cpu" else 64
            )
            self._plans[window, repeat] = (
                [self._kernel(batch, repeat, dtype) for batch in batches],
                self._tensor(np.maximum(places, 0).ravel()),
                torch.where(self._tensor(places < 0), -torch.inf, 0.0)[..., None].float(),
            )
        return self._plans[window, repeat]

    def _kernel(self, batch: Batch, repeat: int, dtype: torch.dtype) -> _Kernel:
        flat = batch.slots.ravel()
        slots = slice(flat[0], flat[-1] + 1) if (np.diff(flat) == 1).all() else self._tensor(flat)
        mask = None
        if batch.visible is not None:
            mask = torch.where(self._tensor(batch.visible), 0.0, _HIDDEN).to(dtype)[:, None]
            mask = mask.repeat_interleave(repeat, 2) if mask.shape[2] > 1 else mask
        return _Kernel(len(batch.rows), self._tensor(batch.rows.ravel()), slots, mask)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


_current: ContextVar[Pass] = ContextVar("pass")


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of the scores in fp32."""
    if q.device.type == "cpu" and not softcap and k.shape == v.shape:
        return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=scale)
    scores = q.float() @ k.float().mT * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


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
    output = _current.get().attend(
        query[0].transpose(0, 1),
        torch.cat((key[0].transpose(0, 1), value[0].transpose(0, 1)), -1),
        attention_mask.window,
        query.shape[-1] ** -0.5 if scaling is None else scaling,
        options.get("softcap"),
        options.get("s_aux"),
    )
    return output[None], None


def _mask(*_: Any, local_size: int | None = None, **options: Any) -> _Reach:
    if options.get("use_vmap"):
        raise Unsupported("its attention mask is not plainly causal")
    return _Reach(local_size)


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, _mask)
