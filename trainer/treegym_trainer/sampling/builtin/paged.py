"""The KV cache on a GPU: one paged attention call for each layer, and decoding steps under CUDA graphs.

The device holds a page table, with a row (a lane) for each running sequence. A pass writes its own tokens'
slots there, so the host uploads only what a sequence took from the prefix cache.

A decoding step is padded to one of a few batch sizes, each with its own graph and its own input tensor.
Padding rows use a spare lane, slot and recurrent state. A pass with prompt tokens in it runs without a graph.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treegym_trainer.sampling.builtin.attention import MOST_SEQUENCES, Options, Store, reason, run_model
from treegym_trainer.sampling.builtin.attention_plan import Run
from treegym_trainer.sampling.builtin.graphs import Graphs, forbid_host_reads
from treegym_trainer.sampling.builtin.paged_attention import paged_attention
from treegym_trainer.sampling.builtin.state_index import SPARE, START
from treegym_trainer.sampling.builtin.state_pool import StatePool

logger = logging.getLogger(__name__)

BATCH_SIZES = (8, 32, 64, 128, MOST_SEQUENCES)
_TILE = 64  # tokens


class PagedCache:
    """A `KVCache` for GPUs. It also runs on a CPU, slowly, with plain attention and no graphs.

    Args:
        model: A model whose attention is the sampler's.
        capacity: The number of slots.
        context: The longest sequence to expect. A longer one makes the page table grow.
        graphs: Whether to capture decoding steps.
        states: The pool of recurrent states, for a model that has them.
    """

    most_tokens = 4096

    def __init__(
        self, model: Any, capacity: int, context: int, graphs: bool = True, states: StatePool | None = None
    ) -> None:
        self.graphs, self.states = graphs, states
        self.attention: Callable[..., Tensor] = paged_attention
        self._model, self._device = model, model.device
        self._spare_slot = capacity
        self._width = min(capacity, context)
        self._graphs = Graphs(self._device)
        most = min(states.capacity, MOST_SEQUENCES) if states else MOST_SEQUENCES
        self._sizes = [*(size for size in BATCH_SIZES if size < most), most]
        self.release()

    def logits(self, tokens: list[int], runs: list[Run], rows: list[int]) -> Tensor:
        self._upload_paths(runs)
        if len(tokens) > len(runs):
            return self._prefill(tokens, runs, rows)
        inputs = [
            tokens,
            [len(run.path) - 1 for run in runs],
            [run.path.item(-1) for run in runs],
            [run.lane for run in runs],
        ]
        if self.states:
            inputs += [[run.source for run in runs], [run.target for run in runs]]
        logits = self._decode(next(size for size in self._sizes if size >= len(runs)), inputs)
        return logits[: len(rows)] if rows == list(range(len(rows))) else logits[rows]

    def forget(self, lane: int) -> None:
        self._filled[lane] = 0

    def release(self) -> None:
        self.store = Store(self._spare_slot + 1)
        self._logits: Tensor | None = None
        self._drop_table()
        if self.states:
            self.states.release()

    def claim(self) -> None:
        """Allocate the cache and capture every graph now, rather than at first use."""
        self._upload_paths([])
        for size in reversed(self._sizes):  # the smaller ones then fit in the pool of the largest
            self._decode(size, [])

    def check_capturable(self) -> None:
        """Raise if a decoding step makes the host wait for the GPU, as some mixtures of experts do."""
        self._upload_paths([])
        inputs = self._padded(self._sizes[0], []).to(self._device)
        self._step(inputs)
        with forbid_host_reads(self._device):
            self._step(inputs)

    def stop_capturing(self, error: Exception) -> None:
        name = type(self._model).__name__
        logger.warning(f"{name} is sampled without CUDA graphs, which is slower: {reason(error)}.")
        self.graphs = False

    def _drop_table(self) -> None:
        self._steps: dict[int, tuple[Tensor, Callable[[], None]]] = {}
        self._graphs.reset()
        self._table: Tensor | None = None
        self._filled = [0] * MOST_SEQUENCES

    def _upload_paths(self, runs: list[Run]) -> None:
        if (longest := max((len(run.path) for run in runs), default=0)) > self._width:
            self._width = min(self._spare_slot, 2 * longest)
            self._drop_table()
        if self._table is None:
            self._table = torch.empty(MOST_SEQUENCES + 1, self._width, dtype=torch.int32, device=self._device)
        for rows, path, lane, *_ in runs:
            if (start := self._filled[lane]) < (stop := len(path) - len(rows)):
                self._table[lane, start:stop] = torch.from_numpy(path[start:stop].astype(np.int32))
            self._filled[lane] = len(path)

    def _prefill(self, tokens: list[int], runs: list[Run], rows: list[int]) -> Tensor:
        inputs = [
            np.array(tokens),
            np.concatenate([np.arange(len(run.path) - len(run.rows), len(run.path)) for run in runs]),
            np.concatenate([run.path[-len(run.rows) :] for run in runs]),
            np.repeat([run.lane for run in runs], [len(run.rows) for run in runs]),
        ]
        starts = [*(start for run in runs for start in run.rows[::_TILE]), len(tokens)]
        tensor = partial(torch.tensor, device=self._device)
        mixers = self.states.advancing_runs(runs) if self.states else None
        logits = self._run(tensor(np.stack(inputs)), tensor(starts), _TILE, tensor(rows or [0]), mixers)
        return logits[: len(rows)]

    def _decode(self, size: int, inputs: list[list[int]]) -> Tensor:
        if size not in self._steps:
            # Capturing runs the step, which must not advance a real state. So it runs on padding alone.
            fixed = self._padded(size, []).to(self._device)
            step = partial(self._step, fixed)
            self._steps[size] = fixed, step
            try:
                if self.graphs:
                    self._steps[size] = fixed, self._graphs.capture(step)
            except RuntimeError as error:
                self.stop_capturing(error)
        self._steps[size][0].copy_(self._padded(size, inputs))
        self._steps[size][1]()
        assert self._logits is not None
        return self._logits

    def _padded(self, size: int, inputs: list[list[int]]) -> Tensor:
        padded = np.empty((6, size), np.int64)
        padded.T[:] = 0, 0, self._spare_slot, MOST_SEQUENCES, START, SPARE
        if inputs:
            padded[: len(inputs), : len(inputs[0])] = inputs
        return torch.from_numpy(padded)

    def _step(self, inputs: Tensor) -> None:
        """What a graph captures. All sizes leave their logits in one tensor, outside the graphs' pool."""
        size = inputs.shape[1]
        mixers = self.states.advancing(inputs[4], inputs[5], [1] * size) if self.states else None
        logits = self._run(inputs[:4], torch.arange(size + 1, device=self._device), 1, 0, mixers)
        if self._logits is None:
            self._logits = logits.new_empty(MOST_SEQUENCES, logits.shape[1])
        self._logits[:size].copy_(logits)

    def _run(
        self,
        inputs: Tensor,
        starts: Tensor,
        longest: int,
        rows: Tensor | int,
        mixers: AbstractContextManager[None] | None,
    ) -> Tensor:
        tokens, positions, slots, lanes = inputs
        table = self._table
        assert table is not None
        table.view(-1).index_copy_(0, lanes * self._width + positions, slots.int())
        # Triton compiles a kernel again for an address of another alignment, and new tensors have the same.
        lanes, positions = lanes.clone(), positions.clone()

        def attend(index: int, query: Tensor, entries: Tensor, options: Options) -> Tensor:
            layer = self.store.write(index, slots, entries)
            return self.attention(query, layer, table, lanes, positions, starts, longest, *options)

        return run_model(self._model, attend, tokens, positions, rows, mixers)
