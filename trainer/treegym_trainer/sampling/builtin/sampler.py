"""The built-in sampler: an engine on a thread of its own, driven from the event loop.

Requests made in one pass of the event loop enter the same step, in order, so batches never depend on how
long anything took once callers move in lockstep. Weight updates run on the same thread, between steps.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from treegym.errors import RunError
from treegym.trainer_api import ModelSettings, parse_size
from treegym_trainer.chat.template import Chat
from treegym_trainer.models import devices, loading
from treegym_trainer.sampling.base import Completion, SamplingRequest
from treegym_trainer.sampling.builtin import linears
from treegym_trainer.sampling.builtin.engine import Engine
from treegym_trainer.sampling.builtin.paged import PagedCache
from treegym_trainer.sampling.builtin.replica import Replica
from treegym_trainer.sampling.builtin.runners import Sequence
from treegym_trainer.sampling.builtin.startup import choose_runner

T = TypeVar("T")

_STEPS_BEFORE_PACKING = 8  # packing costs a few steps' time, which one-token replies would never win back


async def open_builtin(
    settings: ModelSettings, chat: Chat, weights: torch.nn.Module | None, version: int, share: bool
) -> "BuiltinSampler":
    """Sample from `weights`, or else load the model. With `share`, they may be read in place."""

    def build() -> BuiltinSampler:
        device = devices.pick_device(settings.device)
        dtype = devices.pick_dtype(settings.dtype, device)
        model = loading.load_model(settings.name, device, dtype) if weights is None else weights
        replica = Replica(model, device, dtype, share or weights is None)
        memory = parse_size(settings.cache_memory) if settings.cache_memory else None
        decode = partial(chat.codec.decode, continues=True)
        # Beside a trainer that is at work, or other local models, memory is claimed before it is needed.
        claim = weights is None or not share
        return BuiltinSampler(replica, decode, memory, version, context=chat.context_length, claim=claim)

    thread = ThreadPoolExecutor(1, "sampler")  # not the loop's own, whose OpenMP workers would stay for good
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, build)
    finally:
        thread.shutdown(wait=False)


class BuiltinSampler:
    """A `Sampler` in this process.

    Args:
        replica: The model.
        decode: Turns token ids into text, for stop strings.
        memory: The KV cache's size in bytes. None takes a share of the free memory.
        version: How many training steps the weights have seen.
        **options: Those of `choose_runner`.

    Example:
        sampler = BuiltinSampler(Replica(model, device, dtype, share=True), tokenizer.decode, 2**30)
        completion = await sampler.sample(SamplingRequest(prompt_ids, max_tokens=64))
    """

    repeatable = True

    def __init__(
        self,
        replica: Replica,
        decode: Callable[[list[int]], str],
        memory: int | None,
        version: int = 0,
        **options: Any,
    ) -> None:
        self.replica = replica
        with torch.inference_mode():
            runner = choose_runner(replica.model, memory, **options)
        self.engine = Engine(runner, decode, version)
        self._packs = not isinstance(getattr(runner, "cache", None), PagedCache)
        self._thread: ThreadPoolExecutor | None = None
        self._driver: asyncio.Task[None] | None = None
        self._arrivals: list[Sequence] = []
        self._futures: dict[Sequence, asyncio.Future[Completion]] = {}
        self._steps = 0

    async def sample(self, request: SamplingRequest) -> Completion:
        sequence = Sequence.of(request)
        future = self._futures[sequence] = asyncio.get_running_loop().create_future()
        self._arrivals.append(sequence)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await future
        finally:
            sequence.cancelled = True
            self._futures.pop(sequence, None)

    async def update(self, weights: torch.nn.Module, version: int) -> None:
        def load() -> None:
            self._reset()
            if self.replica.load(weights):
                self.engine.runner.release()  # CUDA graphs hold the old addresses
            self.engine.version = version

        await self._on_thread(load)

    async def release(self) -> None:
        def free() -> None:
            self._reset()
            self.engine.runner.release()
            self.replica.release()
            if self.replica.device.type == "cuda":
                torch.cuda.empty_cache()

        await self._on_thread(free)
        if not self._futures and self._thread:
            # Each thread has its own OpenMP workers, and more workers than cores slow the trainer's down.
            self._thread.shutdown()
            self._thread = None

    async def close(self) -> None:
        self._fail(RunError("The sampler was closed."))
        if self._driver:
            await asyncio.wait([self._driver])
        await self.release()

    async def _drive(self) -> None:
        while self._futures:
            arrivals, self._arrivals = self._arrivals, []
            try:
                finished = await self._on_thread(partial(self._step, arrivals))
            except Exception as error:
                self._fail(error)
                continue
            for sequence, completion in finished.items():
                if (future := self._futures.pop(sequence, None)) and not future.done():
                    future.set_result(completion)

    def _step(self, arrivals: list[Sequence]) -> dict[Sequence, Completion]:
        try:
            self.replica.restore()
            self._steps += 1
            if self._packs and self._steps == _STEPS_BEFORE_PACKING:
                linears.pack(self.replica.model)
            return self.engine.step(arrivals)
        except Exception:
            self.engine.abandon()  # the index may name slots that were never written
            raise

    def _reset(self) -> None:
        self.engine.restart()
        linears.unpack(self.replica.model)
        self._steps = 0

    def _fail(self, error: Exception) -> None:
        for sequence, future in self._futures.items():
            sequence.cancelled = True
            if not future.done():
                future.set_exception(error)
        self._futures.clear()

    def _on_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        self._thread = self._thread or ThreadPoolExecutor(1, "sampler")
        return asyncio.get_running_loop().run_in_executor(self._thread, _without_gradients, work)


def _without_gradients(work: Callable[[], Any]) -> Any:
    with torch.inference_mode():
        return work()
