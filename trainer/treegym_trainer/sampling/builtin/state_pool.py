"""The states of recurrent and convolutional layers (mixers), by row, and the passes that advance them.

The model sees one flat row of tokens. In a mixer, the runs of one length become a batch: their states are
read from the pool, advanced by the model's own code, and written back. Rows are named by tensors, so a CUDA
graph can capture a decoding step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor, nn

from treegym_trainer.models.mixers import State, find_mixers, run_mixer
from treegym_trainer.sampling.builtin.attention_plan import Run
from treegym_trainer.sampling.builtin.state_index import RESERVED_ROWS, START

Mix = Callable[[int, nn.Module, Tensor], Tensor]
"""Takes the number of the call in its pass, the mixer, and its input [1, tokens, width]."""


@contextmanager
def replace_mixers(mixers: list[nn.Module], mix: Mix) -> Iterator[None]:
    calls = count()

    def forward(mixer: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return mix(next(calls), mixer, hidden_states)

    for mixer in mixers:
        mixer.forward = partial(forward, mixer)
    try:
        yield
    finally:
        for mixer in mixers:
            del mixer.forward


def state_bytes(layout: list[State]) -> int:
    return sum(tensor.nbytes for state in layout for tensor in state.values())


class StatePool:
    """Room for `capacity` states. `layout` has, for each call of a mixer, the shapes of one state."""

    def __init__(self, model: Any, layout: list[State], capacity: int) -> None:
        self.capacity = capacity
        self._mixers, self._device = find_mixers(model), model.device
        self._layout = layout
        self.release()

    def release(self) -> None:
        self.layers: list[State] = []
        self._scratch: dict[Any, Tensor] = {}

    @contextmanager
    def advancing(self, sources: Tensor, targets: Tensor, lengths: list[int]) -> Iterator[None]:
        """Within this, run i of a pass has `lengths[i]` tokens, and goes from one row to another."""
        if not self.layers:
            self.layers = [{key: self._allocate(like) for key, like in s.items()} for s in self._layout]
        batches = [(len(list(alike)), length) for length, alike in groupby(lengths)]
        with replace_mixers(self._mixers, partial(self._mix, sources, targets, batches)):
            yield

    def advancing_runs(self, runs: list[Run]) -> AbstractContextManager[None]:
        rows = torch.tensor([[run.source for run in runs], [run.target for run in runs]], device=self._device)
        return self.advancing(rows[0], rows[1], [len(run.rows) for run in runs])

    def _allocate(self, like: Tensor) -> Tensor:
        rows = like.new_empty(RESERVED_ROWS + self.capacity, *like.shape[1:], device=self._device)
        rows[START].zero_()
        return rows

    def _mix(
        self,
        sources: Tensor,
        targets: Tensor,
        batches: list[tuple[int, int]],
        index: int,
        mixer: nn.Module,
        hidden: Tensor,
    ) -> Tensor:
        layer = self.layers[index]
        before = {key: self._read(key, rows, sources) for key, rows in layer.items()}
        outputs, run, token = [], 0, 0
        for size, length in batches:
            own = slice(run, run + size)
            inputs = hidden[0, token : token + size * length].unflatten(0, (size, length))
            state = {key: tensor[own] for key, tensor in before.items()}
            output, after = run_mixer(mixer, inputs, state, in_place=True)
            for key, rows in layer.items():
                rows.index_copy_(0, targets[own], after[key].to(rows.dtype))
            outputs.append(output.flatten(0, 1))
            run, token = run + size, token + size * length
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _read(self, key: Any, rows: Tensor, sources: Tensor) -> Tensor:
        """The result lasts until the next layer's read. On a CPU fresh memory costs more than the copy."""
        if self._device.type != "cpu":
            return rows.index_select(0, sources)
        key = key, rows.shape[1:], rows.dtype
        if key not in self._scratch or len(self._scratch[key]) < len(sources):
            self._scratch[key] = rows.new_empty(len(sources), *rows.shape[1:])
        return torch.index_select(rows, 0, sources, out=self._scratch[key][: len(sources)])
