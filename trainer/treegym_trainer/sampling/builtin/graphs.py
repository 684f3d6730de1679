"""CUDA graphs: record a function's kernels once, and launch them all with one call."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_capturing = threading.Lock()  # torch allows one capture at a time, and each local model has its own thread


class Graphs:
    """Graphs that never run at the same time, and so share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None
        # Kept for good, since cuBLAS keeps a workspace for every stream that it has seen.
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None

    def reset(self) -> None:
        """Start a new pool. The caller drops the graphs of the old one, which frees it."""
        self._pool = None

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats `step`'s kernels on the same addresses. On a CPU it is `step` itself.

        `step` must leave its results in tensors that already exist, and be safe to run twice.
        """
        if self._device.type != "cuda":
            return step
        with _capturing, torch.cuda.device(self._device):
            stream, graph = self._stream, torch.cuda.CUDAGraph()
            if self._pool is None:
                torch.cuda.empty_cache()  # during a capture, the allocator cannot reclaim cached blocks
                self._pool = torch.cuda.graph_pool_handle()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # compiles the kernels, and gives cuBLAS its workspace for this stream
                stream.synchronize()
                # Other threads go on using the GPU, to train or to write a checkpoint.
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        return graph.replay


@contextmanager
def forbid_host_reads(device: torch.device) -> Iterator[None]:
    """Make torch raise where the host would wait for the GPU. Inside a capture that would leave CUDA in a
    state that is hard to recover from. This acts on every thread, so it is for start-up only."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # it calls itself a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
