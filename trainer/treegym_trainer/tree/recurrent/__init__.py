"""Recurrent and convolutional layers on a tree: a branch starts from its parent's final state.

A mixer is handed the chunk's row like any other layer. It is run on batches of segments instead (see
`segments.py`), and the results are put back in the row's order. The states that later chunks start from are
shared as keys and values are, so their gradients come back when the chunk is closed.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from treegym_trainer.models.mixers import State, run_mixer
from treegym_trainer.models.support import Unsupported
from treegym_trainer.tree.layout import Ints, joined
from treegym_trainer.tree.recurrent.segments import Plan, plan_segments
from treegym_trainer.tree.shared import Shared
from treegym_trainer.tree.visibility import whole

# Tokens that take about as long as one more call. A GPU waits for the kernels' launches.
CALL_COST = {"cpu": 64, "cuda": 512}

_CARRIED = ("carried", 0)  # in an exported state: the inputs of the tokens that it has yet to run


class Recurrence:
    """The mixers' work in one pass.

    Args:
        ends: Where each token's subtree ends, counted from the chunk's start.
        positions: Each token's position.
        earlier: By position, the open pass that holds the state after that ancestor.
    """

    def __init__(
        self, ends: Ints, positions: Ints, earlier: Mapping[int, "Recurrence"], device: torch.device
    ) -> None:
        carried = {at: len(other.plan.exports[at].carried) for at, other in earlier.items()}
        plan = plan_segments(ends, positions, carried, CALL_COST.get(device.type, 512))
        self.plan: Plan = plan
        self._imports = [(earlier[at], at) for at in plan.imports]
        self._tokens = torch.from_numpy(joined([batch.tokens.ravel() for batch in plan.batches])).to(device)
        self._outputs = torch.from_numpy(plan.outputs).to(device)
        self._rows = [
            [(source, torch.tensor(rows, device=device)) for source, rows in batch.states]
            for batch in plan.batches
        ]
        self._shares = True
        self._shared: dict[tuple[nn.Module, int], dict[tuple[str, int], Shared]] = {}

    def shared(self) -> list[Shared]:
        return [part for state in self._shared.values() for part in state.values()]

    def release(self) -> None:
        self._shares = False
        self._shared.clear()

    def mix(self, mixer: nn.Module, hidden: Tensor) -> Any:
        """The mixer's output for the chunk's row, (1, tokens, width)."""
        if hidden.shape[:2] != (1, len(self._outputs)):
            raise Unsupported("its recurrent layers are not run on exactly the tokens it is given")
        states: list[State] = [
            {key: part.read(slice(None)) for key, part in other._shared[mixer, at].items()}
            for other, at in self._imports
        ]
        inputs = whole([hidden.squeeze(0), *(state.pop(_CARRIED) for state in states if _CARRIED in state)])
        # One gather for all the batches: going backward, each gather fills a tensor of the row's size.
        parts = inputs.index_select(0, self._tokens).split([batch.tokens.size for batch in self.plan.batches])
        outputs = []
        for batch, part, rows in zip(self.plan.batches, parts, self._rows, strict=True):
            output, final = run_mixer(mixer, part.unflatten(0, batch.tokens.shape), _gathered(states, rows))
            outputs.append(output)
            states.append(final)
        for at, (source, row, carried) in self.plan.exports.items():
            state = {} if source < 0 else {key: each[row : row + 1] for key, each in states[source].items()}
            if len(carried):
                state[_CARRIED] = inputs[carried[0] : carried[0] + 1]
            if self._shares and (mixer, at) not in self._shared:  # a checkpointed layer comes here twice
                self._shared[mixer, at] = {key: Shared(value) for key, value in state.items()}
        return tree_map(self._in_row_order, *outputs)

    def _in_row_order(self, *outputs: Tensor) -> Tensor:
        return whole([output.flatten(0, 1) for output in outputs]).index_select(0, self._outputs)[None]


def _gathered(states: list[State], rows: list[tuple[int, Tensor]]) -> State | None:
    if not rows:
        return None
    return {
        key: whole([states[source][key].index_select(0, index) for source, index in rows])
        for key in states[rows[0][0]]
    }
