"""One learner in each process. Rank 0 runs the loop and broadcasts each call before making it itself,
so all ranks make the same calls in the same order, and no other rank ever touches an environment."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from treegym.errors import RunError, UserError
from treegym_trainer.errors import OutOfMemory
from treegym_trainer.launch.torchrun import launched_world
from treegym_trainer.learning.learner import Learner, LearnerSettings
from treegym_trainer.models.devices import pick_device

logger = logging.getLogger(__spec__.name if __spec__ else __name__)

# The other ranks sit in a broadcast for as long as rank 0 samples.
_CALL_TIMEOUT = timedelta(days=7)
_WATCH_SECONDS = 60
_OUT_OF_MEMORY = 12  # a follower's exit code


class Ranks:
    """Rank 0's handle. Calls run in a thread of their own, and leave the event loop to the episodes."""

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._calls: dist.ProcessGroup | None = None
        self._followers: list[subprocess.Popen[bytes]] = []
        self.learner: Learner

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call `Learner.<method>` on every rank, and return rank 0's result."""
        work = asyncio.wrap_future(self._thread.submit(self._call, method, arguments))
        crash = None
        while not (await asyncio.wait([work], timeout=_WATCH_SECONDS))[0]:
            if crash:  # NCCL would wait half an hour for the dead rank, and cannot be interrupted
                logger.error(f"{crash} The same command resumes from the last checkpoint.")
                os._exit(1)
            crash = self._lost_follower(0)
        return work.result()

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            # Samples are not broadcast: `update` sends each rank its own part of them, as tensors.
            self._broadcast((method, ([], *arguments[1:]) if method == "update" else arguments))
            return getattr(self.learner, method)(*arguments)
        except RuntimeError as error:
            if not isinstance(error, RunError) and (crash := self._lost_follower(1)):
                raise RunError(crash) from error
            raise

    def _broadcast(self, message: object) -> None:
        if self._calls is not None:
            dist.broadcast_object_list([message], src=0, group=self._calls)

    def _lost_follower(self, timeout: float) -> str | None:
        for rank, process in enumerate(self._followers, 1):
            with suppress(subprocess.TimeoutExpired):
                if (code := process.wait(timeout)) == _OUT_OF_MEMORY:
                    return f"Training process {rank} ran out of memory. The settings to change are above."
                if code:
                    hint = (
                        "It was killed, most likely for want of memory"
                        if code == -9
                        else "Its error is above"
                    )
                    return f"Training process {rank} ended with code {code}. {hint}."
        return None

    def _start(self, settings: LearnerSettings, stack: ExitStack) -> None:
        world, store = launched_world() or settings.train.processes or 1, None
        device = pick_device(settings.model.device)
        if world > 1:
            if not launched_world():
                if device.type == "cuda" and torch.cuda.device_count() < world:
                    raise UserError(
                        f"{world} processes need a GPU each, and there are fewer. Lower --processes."
                    )
                store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="treegym-"))) / "ranks"
                self._followers = stack.enter_context(_spawn(world, store, device.type))
            device, self._calls = stack.enter_context(_join(0, world, store, device.type))
            stack.push(self._dismiss)
        self._broadcast(settings)
        self.learner = Learner(settings, device, sharded=world > 1)

    def _dismiss(self, failure: object, *_: object) -> None:
        # After a failure the others may be stuck in another collective. They then end with our connection.
        if failure is None:
            self._broadcast(None)


@asynccontextmanager
async def open_ranks(settings: LearnerSettings) -> AsyncIterator[Ranks]:
    with ExitStack() as stack, ThreadPoolExecutor(1, "learner") as thread:
        ranks = Ranks(thread)
        await asyncio.wrap_future(thread.submit(ranks._start, settings, stack))
        yield ranks


def follow(rank: int, world: int, store: Path | None, device_type: str) -> None:
    """Be a rank other than 0 until told to stop. Signals are for rank 0, which needs us in order to save."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with _join(rank, world, store, device_type) as (device, calls):

        def receive() -> Any:
            box = [None]
            try:
                dist.broadcast_object_list(box, src=0, group=calls)
            except RuntimeError:
                raise SystemExit(1) from None  # rank 0 is gone, and has said why
            return box[0]

        try:
            learner = Learner(receive(), device, sharded=True)
            while call := receive():
                getattr(learner, call[0])(*call[1])
        except OutOfMemory as error:
            # The others wait in a collective call, which only this process's end releases them from.
            logger.error(f"Training process {rank}: {error}")
            os._exit(_OUT_OF_MEMORY)
        except (UserError, RunError):
            # Every rank finds these at once. Wait, so that rank 0 reports the error and not our exit.
            receive()


@contextmanager
def _join(rank: int, world: int, store: Path | None, device_type: str) -> Iterator[tuple[torch.device, Any]]:
    """Give this rank's device, and the group that carries rank 0's calls."""
    device, threads = torch.device(device_type), torch.get_num_threads()
    if device_type == "cuda":
        device = torch.device("cuda", rank if store else int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if store:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.set_num_threads(max(1, threads // world))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo",
        store=dist.FileStore(str(store), world) if store else None,
        rank=rank,
        world_size=world,
    )
    try:
        yield device, dist.new_group(backend="gloo", timeout=_CALL_TIMEOUT)
    finally:
        torch.set_num_threads(threads)
        dist.destroy_process_group()


@contextmanager
def _spawn(world: int, store: Path, device_type: str) -> Iterator[list[subprocess.Popen[bytes]]]:
    # They get our import path, so that they can find a user's own loss.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(1, world):
            command = [sys.executable, "-m", __name__, str(rank), str(world), str(store), device_type]
            processes.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def _exit_with_rank_zero() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_rank_zero, daemon=True).start()
    follow(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
