"""The one rollout loop. Every job yields exactly one episode: scored, or failed with its cause."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from dataclasses import dataclass

from treegym.errors import EpisodeFailure, RunError
from treegym.models.base import ContextOverflow, Model, Request
from treegym.rollout.barrier import BatchBarrier, Slot
from treegym.rollout.loaded_env import LoadedEnv
from treegym.rollout.recorder import Recorder, episode_seed
from treegym.rollout.session import Session
from treegym.runs.episodes import Episode, StopReason
from treegym.runtimes.worker import WorkerLost
from treegym.tasks.splits import Task

__all__ = ["FailureLimit", "Job", "episode_seed", "play"]

_LOSSES_BEFORE_DEDICATED = 3
_CRASHES_ALONE = 3


@dataclass(frozen=True)
class Job:
    loaded: LoadedEnv
    task: Task
    rollout: int
    seed: int
    scripted_roles: bool = False
    """Leave every role unbound, for the oracle or idle policy to script."""


async def play(
    jobs: Iterable[Job], policy: Model | str, *, concurrency: int = 128, lockstep: bool = False
) -> AsyncGenerator[tuple[Job, Episode], None]:
    """Play the jobs with a model, `oracle` or `idle`, and yield each as it ends.

    To stop early, close the generator (`contextlib.aclosing`), which cancels the episodes in flight.
    """
    pending = enumerate(jobs)
    gate = BatchBarrier()
    finished: asyncio.Queue[tuple[Job, Episode] | Exception | None] = asyncio.Queue(concurrency)

    async def run(slot: Slot) -> None:
        try:
            for slot.order, job in pending:
                await finished.put((job, await _play_job(job, policy, slot if lockstep else None)))
            gate.leave(slot)
            await finished.put(None)
        except Exception as error:
            await finished.put(error)

    runners = [asyncio.create_task(run(gate.join())) for _ in range(concurrency)]
    try:
        running = len(runners)
        while running:
            item = await finished.get()
            if item is None:
                running -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield item
    finally:
        for runner in runners:
            runner.cancel()
        await asyncio.gather(*runners, return_exceptions=True)


async def _play_job(job: Job, policy: Model | str, slot: Slot | None) -> Episode:
    """Play from the start again while the worker is lost through what may be another episode's fault."""
    loaded = job.loaded
    loaded.check_policy(policy if isinstance(policy, str) else "model")
    shared_losses = dedicated_losses = 0
    while True:
        episode = Episode(loaded.name, job.task.id, job.task.data, job.rollout, job.seed)
        recorder = Recorder(episode, policy, {} if job.scripted_roles else loaded.roles, slot)
        alone = shared_losses >= _LOSSES_BEFORE_DEDICATED
        try:
            async with _session(loaded, recorder, alone) as session:
                await _play_episode(loaded, recorder, session)
        except WorkerLost as lost:
            lost.with_traceback(None)  # the worker keeps this error, and must not keep the episode with it
            if not alone:
                shared_losses += (
                    _LOSSES_BEFORE_DEDICATED if session and session.worker.suspect is session else 1
                )
                continue
            dedicated_losses += 1
            # A crash may come from outside (a lost node, the OOM killer), so it gets more chances.
            if lost.cause == "worker_crash" and dedicated_losses < _CRASHES_ALONE:
                continue
            recorder.fail(lost)
        except EpisodeFailure as failure:
            recorder.fail(failure)
        return episode


@contextlib.asynccontextmanager
async def _session(loaded: LoadedEnv, recorder: Recorder, alone: bool) -> AsyncIterator[Session | None]:
    """The episode's place in a worker, or None for a workflow that drives no environment."""
    if loaded.workflow and not loaded.workflow.drives_env:
        yield None
        return
    async with contextlib.AsyncExitStack() as stack:
        if alone and recorder.slot:
            recorder.slot.set_absent(True)
        worker = await (stack.enter_async_context(loaded.pool.dedicated()) if alone else loaded.pool.shared())
        if recorder.slot:
            recorder.slot.set_absent(False)
        session = loaded.session(worker, recorder.aside() if loaded.workflow else recorder)
        try:
            yield session
        finally:
            await session.close(wait=recorder.done)


async def _play_episode(loaded: LoadedEnv, recorder: Recorder, session: Session | None) -> None:
    if loaded.workflow:
        return await loaded.workflow.play(recorder, session)
    assert session is not None
    if not loaded.scripted:
        return await session.solve()
    await session.reset()
    while not recorder.done:
        if recorder.policy != "model":
            await session.step(await session.scripted_reply())
            continue
        try:
            reply = await recorder.ask(Request(recorder.context, recorder.episode.tools))
        except ContextOverflow:
            await session.finish(StopReason.CONTEXT)
        else:
            await session.step(reply)


class FailureLimit:
    """Stops a run in which too many episodes fail.

    `add` looks at the recent ones, so a server that dies on day three stops the run soon. It stops only
    when they are clearly past the share; `check` is the exact test of the whole run, for its end.
    """

    _WINDOW = 1000

    def __init__(self, share: float) -> None:
        self._share = share
        self._episodes = 0
        self._causes: Counter[str] = Counter()
        self._details: dict[str, str] = {}
        self._recent = self._recent_failed = 0.0

    def add(self, episode: Episode) -> None:
        self._episodes += 1
        keep = 1 - 1 / self._WINDOW
        self._recent = self._recent * keep + 1
        self._recent_failed = self._recent_failed * keep + (episode.failure is not None)
        if episode.failure is not None:
            self._causes[episode.failure] += 1
            self._details[episode.failure] = episode.failure_detail or ""
            expected = self._share * self._recent
            margin = 4 * math.sqrt(expected * (1 - self._share)) + 8 if self._share else 0
            if self._recent_failed > expected + margin:
                raise self._error()

    def check(self) -> None:
        if self._causes.total() > self._share * self._episodes:
            raise self._error()

    def _error(self) -> RunError:
        causes = ", ".join(f"{cause} ({count})" for cause, count in self._causes.most_common())
        detail = self._details[self._causes.most_common(1)[0][0]]
        return RunError(
            f"Stopped: more than {self._share:.0%} of episodes are failing (max_failures). "
            f"{self._causes.total()} of {self._episodes} failed: {causes}.\n{detail}"
        )
