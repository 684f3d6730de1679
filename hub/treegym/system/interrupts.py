"""Ctrl-C and SIGTERM cancel a command's coroutine, so that its `finally` blocks save and clean up."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


def run(work: Coroutine[Any, Any, _T]) -> _T:
    """Like `asyncio.run`, also in a notebook. A signal ends in `Interrupted`, at once if Ctrl-C follows."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    received: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        if received and number == signal.SIGTERM:
            return  # a scheduler and a launcher may each send one; what they do not wait for, they kill
        if received:
            raise Interrupted(number)
        received.append(number)
        if not loop.is_closed():
            loop.call_soon_threadsafe(_stop, task)

    def complete() -> _T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.get_loop().run_until_complete(task)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, on_signal)
        for number in (signal.SIGINT, signal.SIGTERM)
        if in_main_thread
    }
    try:
        return run_blocking(complete)
    except asyncio.CancelledError:
        if not received:
            raise
        raise Interrupted(received[0]) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _stop(task: asyncio.Task[Any]) -> None:
    logger.info("Stopping. Interrupt again to stop without saving.")
    task.cancel()


def run_blocking(run_loop: Callable[..., _T], *arguments: Any) -> _T:
    """Call a function that runs an event loop: on another thread if this one's is taken, as in a notebook."""
    if asyncio._get_running_loop() is None:
        return run_loop(*arguments)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run_loop, *arguments).result()
