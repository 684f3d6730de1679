"""Writing one rank's part of a checkpoint while the next step runs.

No snapshot is taken. Weights and moments change only in the optimiser's step, so they are written from where
they are, and that step waits for the writing. Sampling and the forward and backward passes do not.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treegym.errors import RunError
from treegym_trainer.records.checkpoints import save_tensors


class CheckpointWriter:
    def __init__(self, device: torch.device, sharded: bool) -> None:
        self._device, self._sharded = device, sharded
        self._writing: list[Future[None]] = []

    def start(self, tensors: dict[str, Tensor], folder: Path) -> Future[None]:
        """Every rank calls this. The future is done when all ranks' files are, and fails if any does."""
        self.wait()
        group, stream = self._group, None
        if self._device.type == "cuda":  # on a stream of their own, the copies hold up no kernel
            stream = torch.cuda.Stream(self._device)
            stream.wait_stream(torch.cuda.current_stream(self._device))

        def write() -> None:
            if stream is not None:
                torch.cuda.set_stream(stream)  # for this thread only
            save_tensors(tensors, folder, dist.get_rank() if self._sharded else 0)

        thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing = [thread.submit(_on_all_ranks, write, group)]
        thread.shutdown(wait=False)
        return self._writing[0]

    def wait(self) -> None:
        """Until the tensors may change. An error is left for whoever holds the future."""
        wait(self._writing)

    @cached_property
    def _group(self) -> Any:
        """The writing threads' own, because two threads' collective calls in one group could cross."""
        return dist.new_group(backend="gloo") if self._sharded else None


def _on_all_ranks(work: Callable[[], None], group: Any) -> None:
    if group is None:
        return work()
    own = None
    try:
        work()
    except Exception as error:
        own = f"{type(error).__name__}: {error}"
    failures: list[str | None] = [None] * dist.get_world_size()
    try:
        dist.all_gather_object(failures, own, group=group)
    except RuntimeError as error:
        raise RunError("A training process ended while a checkpoint was being written.") from error
    for rank, failure in enumerate(failures):
        if failure:
            raise OSError(f"training process {rank} failed with {failure}")
