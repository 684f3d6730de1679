"""An environment under TRL's `GRPOTrainer`.

An episode is one sequence: the sampled ids as they came, and between them the environment's turns, masked.
A failed episode has the reward None, which TRL leaves out of its group's baseline.
"""

import asyncio
import logging
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset
from trl.chat_template_utils import add_response_schema, parse_response

from treegym.adapters.games import Game, Games, submit
from treegym.errors import EpisodeFailure, UserError
from treegym.rollout.loop import FailureLimit
from treegym_sdk import Message, assistant, user

logger = logging.getLogger(__name__)

__all__ = ["Environment"]

_MARK = "treegym-reply-mark"


@dataclass
class _Row:
    game: Game
    prompt: list[int] = field(default_factory=list)
    completion: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add(self, ids: list[int], sampled: bool, logprobs: list[float] | None = None) -> None:
        self.completion += ids
        self.mask += [int(sampled)] * len(ids)
        self.logprobs += logprobs or [0.0] * len(ids)


class Environment:
    """Gives `GRPOTrainer` its `train_dataset`, `rollout_func` and `reward_funcs`.

    `max_length` bounds an episode's tokens, and is the model's context if unset. `settings` are `seed` and
    the keys of a config's `[env]` table.
    """

    def __init__(
        self,
        env: str | PathLike[str],
        *,
        max_length: int | None = None,
        max_failures: float = 0.2,
        **settings: Any,
    ) -> None:
        self._games = Games(env, **settings)
        self._max_length = max_length
        self._failures = FailureLimit(max_failures)

    def dataset(self, split: str = "train") -> Dataset:
        """A row's prompt is a task's id: the real prompt exists only once its episode starts."""
        return Dataset.from_dict({"prompt": submit(self._games.task_ids(split)).result()})

    def reward(self, episode_reward: list[float | None], **_: Any) -> list[float | None]:
        return episode_reward

    def rollout(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        rows = [_Row(Game(self._games, task_id)) for task_id in prompts]
        try:
            self._play(rows, trainer)
        finally:
            _together(row.game.close() for row in rows)
        for row in rows:
            episode = row.game.episode
            if episode.failure:
                logger.warning(
                    f"Task {episode.task_id} failed and is not trained on: {episode.failure_detail}"
                )
                filler = [trainer.processing_class.eos_token_id]
                row.prompt, row.completion, row.mask, row.logprobs = filler, filler, [0], [0.0]
            self._failures.add(episode)
        return {
            "prompt_ids": [row.prompt for row in rows],
            "completion_ids": [row.completion for row in rows],
            "env_mask": [row.mask for row in rows],
            "logprobs": [row.logprobs for row in rows] if trainer.use_vllm else None,
            "episode_reward": [row.game.episode.reward for row in rows],
            "episode": [row.game.episode for row in rows],
        }

    def _play(self, rows: list[_Row], trainer: Any) -> None:
        chat = _Chat(trainer)
        limit = self._max_length or trainer.model.config.get_text_config().max_position_embeddings
        room = limit - trainer.args.max_completion_length
        _together(row.game.start() for row in rows)
        for row in _live(rows):
            row.prompt = chat.opening(row.game)
            if len(row.prompt) > room:
                raise UserError(
                    f"A prompt of {len(row.prompt)} tokens leaves no room for a reply within {limit}. "
                    "Raise max_length, or lower max_completion_length."
                )
        # Every process samples equally often, since a sharded model needs them all.
        while any(gather_object([bool(live := _live(rows))])):
            contexts = [row.prompt + row.completion for row in live] or [[chat.tokenizer.eos_token_id]]
            replies, logprobs, *_ = trainer._generate_single_turn(contexts, None, {}, 1)
            messages = []
            for index, row in enumerate(live):
                row.add(replies[index], True, logprobs and logprobs[index])
                messages.append(chat.reply(replies[index], contexts[index], row.game))
            _together(row.game.step(message) for row, message in zip(live, messages, strict=True))
            full = []
            for row in _live(live):
                between = chat.between(row.completion[-1], row.game.added())
                if len(row.prompt) + len(row.completion) + len(between) > room:
                    full.append(row)
                else:
                    row.add(between, False)
            _together(row.game.run_out() for row in full)


class _Chat:
    def __init__(self, trainer: Any) -> None:
        self.tokenizer = trainer.processing_class
        self._arguments = trainer.chat_template_kwargs

    def opening(self, game: Game) -> list[int]:
        return self._encode(self._render(game.context, game.episode.tools))

    def between(self, last_sampled: int, messages: list[Message]) -> list[int]:
        """From the end of a reply to the start of the next. A reply that was cut off gets its end here."""
        ids = self._encode(self._render([user("."), assistant(_MARK), *messages], []).partition(_MARK)[2])
        return ids[1:] if ids[:1] == [last_sampled] else ids

    def reply(self, ids: list[int], context: list[int], game: Game) -> Message:
        tokenizer, tools = self.tokenizer, game.episode.tools
        if not tools:
            return assistant(tokenizer.decode(ids, skip_special_tokens=True))
        if not (getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)):
            try:
                add_response_schema(tokenizer)
            except ValueError as error:
                raise UserError(
                    f"{game.episode.env} has tools, but TRL cannot read this model's calls. {error}"
                ) from None
        return dict(parse_response(tokenizer, ids, prefix=context, tools=tools))

    def _render(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **self._arguments
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def _live(rows: list[_Row]) -> list[_Row]:
    return [row for row in rows if not row.game.done]


def _together(calls: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Wait for them all. An episode's failure is in its record, so only other errors are raised."""

    async def gather() -> list[BaseException | None]:
        return await asyncio.gather(*calls, return_exceptions=True)

    for result in submit(gather()).result():
        if result is not None and not isinstance(result, EpisodeFailure):
            raise result
