"""The hub's `Model` on top of a sampler. A reply's trace holds the very ids that were sampled.

Where a prompt's text extends an earlier turn's, it starts with that turn's ids, which are not encoded again.
Where a template or an agent has rewritten the history, it starts with the longest turn that still stands.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treegym.errors import UserError
from treegym.trainer_api import ContextOverflow, ModelSettings, Reply, Request, RequestRefused, Trace
from treegym_trainer.chat.encoding import after
from treegym_trainer.chat.template import Chat, identity, opened
from treegym_trainer.sampling.base import Sampler, SamplingRequest

if TYPE_CHECKING:
    import torch

_REMEMBERED_TURNS = 64


class Policy:
    def __init__(self, settings: ModelSettings, chat: Chat, sampler: Sampler, trained: bool = False) -> None:
        self.name = settings.name
        self.settings = settings
        self.chat = chat
        self.sampler = sampler
        self.trained = trained

    def conversation(self) -> "Conversation":
        return Conversation(self)

    async def update(self, weights: "torch.nn.Module", version: int) -> None:
        """Sample from `weights` from now on, with no cache left. They have been read when this returns."""
        await self.sampler.update(weights, version)

    async def release(self) -> None:
        """Give the cache's memory back. Nothing may be in flight; the next request starts cold."""
        await self.sampler.release()

    async def close(self) -> None:
        await self.sampler.close()


@dataclass(frozen=True)
class _Turn:
    prompt: str
    prompt_ids: list[int]
    reply: str
    reply_ids: list[int]


class Conversation:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._chat = policy.chat
        self._turns: deque[_Turn] = deque(maxlen=_REMEMBERED_TURNS)
        self._written: dict[str, str] = {}

    async def reply(self, request: Request) -> Reply:
        # Nothing is awaited before the order is placed: lockstep relies on it for repeatable batches.
        chat, settings = self._chat, self._policy.settings
        temperature = settings.temperature if request.temperature is None else request.temperature
        if self._policy.trained and temperature != settings.temperature:
            raise RequestRefused(
                "temperature",
                f"This model is being trained at temperature {settings.temperature:g}. "
                "Drop `temperature` from the request, or set model.temperature.",
            )
        prompt = chat.render(request.messages, request.tools, self._written)
        prompt_ids = self._encode(prompt)
        # Not checked at load: some published tokenizers have a few tokens more, which no prompt holds.
        if chat.vocabulary and (largest := max(prompt_ids, default=0)) >= chat.vocabulary:
            raise UserError(
                f"The tokenizer of {settings.name} gives the token id {largest}, but the model's ids end at "
                f"{chat.vocabulary - 1}. Save the model with its own tokenizer, or resize its embeddings."
            )
        room = chat.context_length - len(prompt_ids)
        if room < 1:
            raise ContextOverflow(
                f"the prompt has {len(prompt_ids)} tokens; the limit is {chat.context_length}"
            )
        sampling = SamplingRequest(
            prompt_ids,
            min(request.max_tokens or room, settings.max_tokens, room),
            temperature,
            request.top_p or settings.top_p,
            request.seed,
            chat.stop_ids,
            [stop for stop in (*settings.stop, *request.stop) if stop],
            request.group,
        )
        completion = await self._policy.sampler.sample(sampling)

        tokens = completion.tokens
        body = tokens[:-1] if tokens and tokens[-1] in chat.stop_ids else tokens
        text = _before_stop(chat.codec.decode(body), sampling.stop)
        message = chat.parse(text, request.tools, prompt, chat.codec.decode(tokens[len(body) :]))
        self._remember(prompt, prompt_ids, body, sampling.stop)
        if message.keys() & {"tool_calls", "reasoning_content"}:
            self._written.setdefault(identity(message), opened(prompt) + text)
        finish = "length" if completion.cut else "tool_calls" if "tool_calls" in message else "stop"
        trace = Trace(prompt_ids, tokens, completion.logprobs, completion.version)
        return Reply(message, finish, len(prompt_ids), len(tokens), trace)

    def _encode(self, prompt: str) -> list[int]:
        known, ids = 0, []
        for turn in reversed(self._turns):
            if len(turn.prompt) + len(turn.reply) > known and prompt.startswith(turn.prompt):
                end = after(prompt, len(turn.prompt), turn.reply)
                if end is not None and end > known:
                    known, ids = end, turn.prompt_ids + turn.reply_ids
        return ids + self._chat.codec.encode(prompt[known:], continues=known > 0)

    def _remember(self, prompt: str, prompt_ids: list[int], ids: list[int], stop: Sequence[str]) -> None:
        decode = self._chat.codec.decode
        text = decode(ids, continues=True)
        kept = _before_stop(text, stop)
        while not kept.startswith(text):  # the history holds no stop string, so neither may these ids
            ids = ids[:-1]
            text = decode(ids, continues=True)
        self._turns.append(_Turn(prompt, prompt_ids, text, ids))


def _before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(string) for string in stop if string in text), default=len(text))]
