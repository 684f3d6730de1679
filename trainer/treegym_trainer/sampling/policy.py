"""Chat messages in, a reply out, through a sampler. The reply's trace holds the sampled ids."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from treegym.trainer_api import ModelSettings, Reply, Request, RequestRefused, Trace
from treegym_trainer.chat.prompts import Prompt, PromptCache, Prompts
from treegym_trainer.chat.template import Chat
from treegym_trainer.sampling.base import Sampler, SamplingRequest

_LONG_TEXT = 1 << 15  # characters (10 ms of tokenising): more is tokenised on a thread


class Policy:
    def __init__(self, settings: ModelSettings, chat: Chat, sampler: Sampler, trained: bool = False) -> None:
        self.name = settings.name
        self.settings = settings
        self.chat = chat
        self.sampler = sampler
        self.trained = trained
        self.prompts = PromptCache(chat)
        self._round: _Round | None = None

    def conversation(self) -> "Conversation":
        return Conversation(self)

    async def close(self) -> None:
        await self.sampler.close()

    async def trains_on_tree(self) -> bool | None:
        """For a profile's estimate of the tokens saved. Call it before sampling."""
        from treegym_trainer.tree.probe import runs_on_tree

        if (replica := getattr(self.sampler, "replica", None)) is None:
            return None  # the weights are in a server
        with ThreadPoolExecutor(1) as thread:  # its OpenMP workers end with it
            return await asyncio.wrap_future(thread.submit(runs_on_tree, replica.model))

    async def build_prompt(self, build: Callable[[], Prompt], on_thread: bool) -> Prompt:
        if self._round is None or self._round.closed:
            self._round = _Round()
        return await self._round.join(build, on_thread)


class _Round:
    """The prompts asked for in one pass of the event loop. If one is long, they are built on a thread.

    Their requests go on together and in order, however long that took: a repeatable sampler's batches must
    not depend on timing.
    """

    def __init__(self) -> None:
        self.closed = self._long = False
        self._jobs: list[tuple[Callable[[], Prompt], Future[Prompt]]] = []
        self._task = asyncio.create_task(self._run())

    async def join(self, build: Callable[[], Prompt], long: bool) -> Prompt:
        result: Future[Prompt] = Future()
        self._jobs.append((build, result))
        self._long |= long
        await asyncio.shield(self._task)
        return result.result()

    async def _run(self) -> None:
        self.closed = True
        if self._long:
            await asyncio.to_thread(self._build)
        else:
            self._build()

    def _build(self) -> None:
        jobs, self._jobs = self._jobs, []
        for build, result in jobs:
            try:
                result.set_result(build())
            except Exception as error:
                result.set_exception(error)


class Conversation:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._prompts = Prompts(policy.prompts)

    async def reply(self, request: Request) -> Reply:
        policy, prompts = self._policy, self._prompts
        chat, settings = policy.chat, policy.settings
        temperature = settings.temperature if request.temperature is None else request.temperature
        if policy.trained and temperature != settings.temperature:
            raise RequestRefused(
                "temperature",
                f"This model is being trained at temperature {settings.temperature:g}. "
                "Drop `temperature` from the request, or set model.temperature.",
            )
        messages, tools = list(request.messages), list(request.tools)
        long = prompts.new_characters(messages, tools) > _LONG_TEXT
        prompt = await policy.build_prompt(partial(prompts.build, messages, tools), long)
        # Nothing more is awaited before the sampler has the request, so that a round stays one batch.
        room = chat.context_length - len(prompt.ids)
        sampling = SamplingRequest(
            prompt.ids,
            min(request.max_tokens or room, settings.max_tokens, room),
            temperature,
            request.top_p or settings.top_p,
            request.seed,
            chat.stop_ids,
            [stop for stop in (*settings.stop, *request.stop) if stop],
            request.group,
        )
        started = time.perf_counter()
        completion = await policy.sampler.sample(sampling)
        seconds, tokens = time.perf_counter() - started, completion.tokens
        message = prompts.add_reply(prompt, tokens, sampling.stop)
        finish = "length" if completion.cut else "tool_calls" if "tool_calls" in message else "stop"
        trace = Trace(prompt.ids, tokens, completion.logprobs, completion.version, seconds, sampling.top_p)
        return Reply(message, finish, len(prompt.ids), len(tokens), trace)
