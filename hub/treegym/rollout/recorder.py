"""Writes one episode's record as it is played. Every call to the policy or a role goes through here."""

import copy
import hashlib
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from treegym.errors import EpisodeFailure
from treegym.models.base import ContextOverflow, Conversation, Model, Reply, Request
from treegym.rollout.barrier import Slot
from treegym.runs.episodes import Episode, StopReason, Turn, Usage
from treegym_sdk import Message, Step
from treegym_sdk.messages import as_assistant


def episode_seed(run_seed: int, *parts: object) -> int:
    """A 31-bit seed that depends on its arguments alone, so never on the order of work."""
    return int.from_bytes(hashlib.sha256(repr((run_seed, *parts)).encode()).digest()[:4]) >> 1


@dataclass(frozen=True)
class BoundRole:
    model: Model
    local: bool


class Recorder:
    def __init__(
        self,
        episode: Episode,
        policy: Model | str,
        roles: Mapping[str, BoundRole],
        slot: Slot | None = None,
    ) -> None:
        """`policy` is a model, `oracle`, `idle`, or `model` when the caller brings the replies."""
        self.episode = episode
        self.policy = policy if isinstance(policy, str) else "model"
        self.policy_name = policy if isinstance(policy, str) else policy.name
        self.roles = roles
        self.slot = slot
        self.done = False
        self._conversation = None if isinstance(policy, str) else policy.conversation()
        self._role_conversations: dict[str, Conversation] = {}
        self._start = 0
        self._reward = 0.0

    @property
    def context(self) -> list[Message]:
        """What the policy sees next."""
        return self.episode.messages[self._start :]

    def aside(self) -> "Recorder":
        """A recorder for the environment's side of a workflow's episode. What it spends is counted here."""
        own = self.episode
        episode = Episode(own.env, own.task_id, own.task, own.rollout, own.seed, usage=own.usage)
        return Recorder(episode, "model", self.roles, self.slot)

    async def ask(self, request: Request, seed: int | None = None) -> Reply:
        """Sample a reply from the policy. It becomes a turn through `add_reply`."""
        assert self._conversation is not None
        return await self._call("policy", self._conversation, request, True, seed)

    async def ask_role(self, name: str, request: Request) -> Reply:
        if name not in self.roles:
            raise EpisodeFailure("role", f"The role {name!r} is not bound. Pass --role {name}=MODEL.")
        role, account = self.roles[name], f"role:{name}"
        if name not in self._role_conversations:
            self._role_conversations[name] = role.model.conversation()
        try:
            reply = await self._call(account, self._role_conversations[name], request, role.local)
        except ContextOverflow as error:
            raise EpisodeFailure("role", f"The context outgrew the role {name!r}: {error}") from None
        except EpisodeFailure as failure:
            raise EpisodeFailure("role", f"The role {name!r} failed. {failure.detail}") from failure
        return replace(reply, message=as_assistant(reply.message, len(request.messages)))

    def show(self, messages: list[Message], replace_context: bool = False) -> None:
        if not isinstance(messages, list) or not all(
            isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages
        ):
            problem = f"`messages` must be a list of chat messages such as user(text), not {messages!r:.200}"
            raise EpisodeFailure("environment_error", problem)
        if replace_context:
            self._start = len(self.episode.messages)
        self.episode.messages += messages

    def add_reply(self, reply: Reply) -> Message:
        """Record a turn that answers the present context, and return its message as `step` sees it."""
        episode = self.episode
        message = as_assistant(reply.message, len(episode.turns))
        turn = Turn(self._start, len(episode.messages), finish_reason=reply.finish_reason)
        turn.prompt_tokens, turn.completion_tokens = reply.prompt_tokens, reply.completion_tokens
        if reply.trace is not None:
            turn.version = reply.trace.version
            episode.traces.append(reply.trace)
        episode.turns.append(turn)
        episode.messages.append(message)
        return message

    def add_call(self, request: Request, reply: Reply) -> Message:
        """Record an agent's call. A context that does not go on from the last one starts afresh."""
        context = self.context
        goes_on = request.messages[: len(context)] == context
        self.show(request.messages[len(context) :] if goes_on else request.messages, not goes_on)
        self.episode.tools += [tool for tool in request.tools if tool not in self.episode.tools]
        return self.add_reply(reply)

    def add_step(self, step: Step) -> None:
        episode = self.episode
        reward = _finite("the reward", step.reward)
        self._reward = _finite("the total reward", self._reward + reward)
        if episode.turns:
            episode.turns[-1].reward += reward
        _add(episode.components, step.components, "components")
        _add(episode.metrics, step.metrics, "metrics")
        self.show(step.messages, step.replace_context)
        if step.success is not None:
            episode.success = bool(step.success)

    def end(self, reason: StopReason, success_reward: float) -> None:
        self.done = True
        self.episode.stop_reason, self.episode.reward = reason, self._reward
        if self.episode.success is None:
            self.episode.success = self._reward >= success_reward - 1e-9

    def rescore(self, step: Step) -> None:
        """An agent gives the whole episode's score. What it names replaces what was there."""
        episode, self._reward = self.episode, 0.0
        for turn in episode.turns:
            turn.reward = 0.0
        components, metrics = episode.components, episode.metrics
        episode.components, episode.metrics = {}, {}
        self.add_step(step)
        episode.components, episode.metrics = components | episode.components, metrics | episode.metrics

    def adopt_score(self, played: Episode) -> None:
        """End with the score of the environment that an agent drove."""
        episode, self.done = self.episode, True
        for name in ("reward", "success", "stop_reason", "components", "metrics", "info"):
            setattr(episode, name, getattr(played, name))
        if episode.turns and played.reward is not None:
            episode.turns[-1].reward += played.reward - sum(turn.reward for turn in episode.turns)

    def observe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What Gymnasium's `reset` returns: a copy, so the caller cannot change the record."""
        episode = self.episode
        info = {
            **episode.info,
            "task_id": episode.task_id,
            "components": episode.components,
            "metrics": episode.metrics,
        }
        if self.done:
            info |= {"stop_reason": episode.stop_reason.value, "success": episode.success}
        return copy.deepcopy(({"messages": self.context, "tools": episode.tools}, info))

    def last_step(self) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """What Gymnasium's `step` returns."""
        observation, info = self.observe()
        terminated = self.episode.stop_reason is StopReason.TERMINATED
        return observation, self.episode.turns[-1].reward, terminated, self.done and not terminated, info

    def fail(self, failure: EpisodeFailure) -> None:
        episode, self.done = self.episode, True
        episode.stop_reason, episode.reward, episode.success = StopReason.FAILED, None, None
        episode.failure, episode.failure_detail = failure.cause, failure.detail

    @contextmanager
    def timing(self, account: str) -> Iterator[Usage]:
        usage = self.episode.usage.setdefault(account, Usage())
        usage.calls += 1
        started = time.perf_counter()
        try:
            yield usage
        finally:
            usage.seconds = max(0.0, usage.seconds + time.perf_counter() - started)

    @contextmanager
    def pausing(self, account: str) -> Iterator[None]:
        """Leave this time out of an account that is being timed."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.episode.usage[account].seconds -= time.perf_counter() - started

    async def _call(
        self,
        account: str,
        conversation: Conversation,
        request: Request,
        in_step: bool,
        seed: int | None = None,
    ) -> Reply:
        with self.timing(account) as usage:
            if seed is None:
                seed = episode_seed(self.episode.seed, self.episode.rollout, account, usage.calls)
            if self.slot and in_step:
                await self.slot.wait()
            group = f"{self.episode.env}/{self.episode.task_id}"
            reply = await conversation.reply(Request(**{**vars(request), "seed": seed, "group": group}))
            usage.prompt_tokens += reply.prompt_tokens or 0
            usage.completion_tokens += reply.completion_tokens or 0
            return reply


def capped(step: Step, wrong: float) -> Step:
    """The grade of an episode that the host ended: never above a wrong answer's."""
    if _finite("the reward", step.reward) > wrong:
        step = replace(step, reward=wrong, components={})  # they would no longer add up to it
    return replace(step, success=False)


def _finite(what: str, value: Any) -> float:
    if getattr(value, "ndim", None) == 0:  # a scalar of numpy or torch, from a workflow
        value = value.item()
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise EpisodeFailure("bad_reward", f"{what.capitalize()} must be a finite number, not {value!r:.60}.")
    return float(value)


def _add(totals: dict[str, float], values: Any, what: str) -> None:
    if not isinstance(values, dict):
        raise EpisodeFailure("bad_reward", f"`{what}` must map names to numbers, not {values!r:.60}.")
    for name, value in values.items():
        totals[name] = totals.get(name, 0.0) + _finite(f"the entry {name!r} of `{what}`", value)
