"""One episode inside a worker. No call is ever repeated: a step may have had its effect."""

import contextlib
import itertools
import math
from typing import TYPE_CHECKING, Any

from treegym.agents.calls import AgentCalls
from treegym.errors import EpisodeFailure, RunError, UserError
from treegym.models.base import Reply, Request
from treegym.rollout.recorder import Recorder, capped
from treegym.runs.episodes import StopReason
from treegym.runtimes.worker import Worker, WorkerLost
from treegym_sdk import Observation, Step
from treegym_sdk.manifest import Manifest
from treegym_sdk.protocol import RemoteError

if TYPE_CHECKING:
    from treegym.runtimes.ray.sandboxes import RaySandboxes
    from treegym_sandboxes import SandboxPool

_numbers = itertools.count()


class Session:
    def __init__(
        self,
        worker: Worker,
        recorder: Recorder,
        manifest: Manifest,
        max_turns: int | None,
        sandbox: "SandboxPool | RaySandboxes | None",
    ) -> None:
        self.worker, self.recorder = worker, recorder
        self.waiting_on_host = 0
        self._manifest, self._max_turns, self._sandbox = manifest, max_turns, sandbox
        self._number = next(_numbers)
        self._host_error: Exception | None = None
        self._has_state = False
        self._calls: AgentCalls | None = None
        worker.episodes[self._number] = self

    async def reset(self) -> None:
        recorder, episode = self.recorder, self.recorder.episode
        params = {
            "task": episode.task,
            "seed": episode.seed,
            "roles": [*recorder.roles],
            "policy": recorder.policy,
        }
        observation = Observation(**await self._call("reset", params))
        recorder.show(observation.messages)
        episode.tools, episode.info = observation.tools, observation.info
        self._max_turns = self._max_turns or observation.max_turns or self._manifest.max_turns

    async def solve(self) -> None:
        """Let the environment's own agent play the whole episode."""
        episode = self.recorder.episode
        calls = self._calls = AgentCalls(self.recorder, self._max_turns or self._manifest.max_turns)
        params = {
            "task": episode.task,
            "seed": episode.seed,
            "model": calls.names[0],
            "roles": calls.names[1],
        }
        # The worker is already watched for hangs.
        calls.finish(await calls.wait(self._call("solve", params), math.inf), self._manifest.reward)

    async def scripted_reply(self) -> Reply:
        """The next reply of the environment's oracle or idle policy."""
        reply = await self._call("script", {"policy": self.recorder.policy})
        try:
            return Reply.of(reply, len(self.recorder.episode.turns))
        except TypeError as error:
            raise EpisodeFailure("environment_error", f"{self.recorder.policy}(): {error}") from None

    async def step(self, reply: Reply) -> None:
        recorder = self.recorder
        step = Step(**await self._call("step", {"message": recorder.add_reply(reply)}))
        recorder.add_step(step)
        if step.terminated or step.truncated:
            reason = StopReason.TERMINATED if step.terminated else StopReason.TRUNCATED
            recorder.end(reason, self._manifest.reward.success)
        elif self._max_turns and len(recorder.episode.turns) >= self._max_turns:
            await self.finish(StopReason.MAX_TURNS)

    async def finish(self, reason: StopReason) -> None:
        """End the episode from the host's side. Running out never scores above a wrong answer."""
        wrong = self._manifest.reward.failure
        result = await self._call("finish", {"reason": reason.value})
        step = Step(**result) if result else Step(reward=wrong)
        self.recorder.add_step(capped(step, wrong))
        self.recorder.end(reason, self._manifest.reward.success)

    async def close(self, wait: bool = True) -> None:
        """`wait` waits for the environment's `close()`; else it runs when the worker next can."""
        try:
            with contextlib.suppress(WorkerLost):  # a finished episode keeps its reward
                if wait:
                    await self._call("close", {})
                else:
                    self.worker.tell("close", {"episode": self._number})
        finally:
            self.worker.episodes.pop(self._number, None)
            if self._sandbox and self._has_state:
                await self._sandbox.end_session(self._number)

    async def serve(self, method: str, params: dict[str, Any]) -> Any:
        """Answer the environment's request. A failure is kept, so that the environment cannot hide it."""
        self.waiting_on_host += 1
        try:
            if method == "http" and self._calls:
                with self.recorder.pausing("environment"):
                    return vars(await self._calls.respond(**params))
            if method == "chat":
                with self.recorder.pausing("environment"):
                    reply = await self.recorder.ask_role(
                        params["role"], Request(params["messages"], params["tools"])
                    )
                return reply.message
            return await self._run_code(**params)
        except (EpisodeFailure, UserError, RunError) as error:
            self._host_error = error
            raise
        finally:
            self.waiting_on_host -= 1

    async def _run_code(self, code: str, stateful: bool, **limits: Any) -> dict[str, Any]:
        from treegym_sandboxes import SandboxError

        if self._sandbox is None:
            raise UserError(f"{self._manifest.name} runs code, so its treegym.toml needs `sandbox = true`.")
        self._has_state |= stateful
        try:
            result = await self._sandbox.run(code, session=self._number if stateful else None, **limits)
        except SandboxError as error:
            raise EpisodeFailure("sandbox", str(error)) from None
        except ValueError as error:  # a limit that the sandbox refuses
            raise UserError(f"{self._manifest.name}: {error}") from None
        return {name: getattr(result, name) for name in ("stdout", "stderr", "exit_code", "timed_out")}

    async def _call(self, method: str, params: dict[str, Any]) -> Any:
        try:
            with self.recorder.timing("environment"):
                result = await self.worker.call(method, {"episode": self._number, **params}, self)
        except RemoteError as error:
            self._host_error = self._host_error or EpisodeFailure("environment_error", error.trace.strip())
        if self._host_error:
            failure, self._host_error = self._host_error, None
            raise failure
        return result
