"""Attention over the KV cache in plain torch: keys are gathered, and a shared prefix is read only once.

`attention_plan.py` decides which queries meet which keys.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treegym_trainer.sampling.builtin.attention import Options, Store, run_model
from treegym_trainer.sampling.builtin.attention_plan import Batch, Run, plan
from treegym_trainer.sampling.builtin.state_pool import StatePool

_HIDDEN = -1e30  # finite, so that a query that sees none of a part's keys gets weight 0 there, not NaN


@dataclass(frozen=True)
class _Kernel:
    """A `Batch` on the device."""

    parts: int
    rows: Tensor
    slots: Tensor | slice
    mask: Tensor | None


class GatheredCache:
    """A `KVCache` for any device, tuned for CPUs."""

    most_tokens = 1024

    def __init__(self, model: Any, capacity: int, states: StatePool | None = None) -> None:
        self.store, self.states = Store(capacity), states
        self._model, self._device = model, model.device

    def logits(self, tokens: list[int], runs: list[Run], rows: list[int]) -> Tensor:
        step = _Pass(self.store, runs, self._device)
        ids, keep = (torch.tensor(values, device=self._device) for values in (tokens, rows or [0]))
        positions = torch.from_numpy(step.positions).to(self._device)
        mixers = self.states.advancing_runs(runs) if self.states else None
        return run_model(self._model, step.attend, ids, positions, keep, mixers)[: len(rows)]

    def forget(self, lane: int) -> None:
        pass

    def release(self) -> None:
        self.store = Store(self.store.capacity)
        if self.states:
            self.states.release()


class _Pass:
    """One forward pass over `runs`."""

    def __init__(self, store: Store, runs: list[Run], device: torch.device) -> None:
        self._store = store
        self._runs = runs
        self._device = device
        self.positions = np.concatenate([np.arange(len(r.path) - len(r.rows), len(r.path)) for r in runs])
        self._slots = self._tensor(np.concatenate([run.path[-len(run.rows) :] for run in runs]))
        self._plans: dict[tuple[int | None, int], tuple[list[_Kernel], Tensor, Tensor]] = {}

    def attend(self, index: int, query: Tensor, entries: Tensor, options: Options) -> Tensor:
        window, scale, softcap, sinks = options
        layer = self._store.write(index, self._slots, entries)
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
                self._runs, self.positions, window, 1 if self._device.type == "cpu" else 64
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
