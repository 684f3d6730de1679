"""An environment as tinker-cookbook's `Env`, with the builders that its training loop takes.

The cookbook trains on the actions' own ids. A failed episode raises, and its `RetryOnFailure` plays another.
"""

import asyncio
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import chz
import tinker
from tinker_cookbook import renderers
from tinker_cookbook.rl import RetryOnFailure, types
from tinker_cookbook.third_party.openai_compat import openai_messages_to_tinker, openai_tools_to_tinker
from tinker_cookbook.tokenizer_utils import get_tokenizer

from treegym.adapters.games import Game, Games
from treegym.errors import UserError
from treegym_sdk import text_of

__all__ = ["DatasetBuilder"]


class Env(types.Env):
    def __init__(self, game: Game, renderer: renderers.Renderer, max_prompt_tokens: int | None) -> None:
        self.game, self._renderer = game, renderer
        self._room = max_prompt_tokens or math.inf

    async def initial_observation(self) -> tuple[tinker.ModelInput, Any]:
        await self.game.start()
        prompt = self._prompt()
        if prompt.length > self._room:
            raise UserError(f"A task opens with {prompt.length} tokens. Raise max_prompt_tokens.")
        return prompt, self._renderer.get_stop_sequences()

    async def step(self, action: list[int], *, extra: Any = None) -> types.StepResult:
        game, renderer = self.game, self._renderer
        parsed, _ = renderer.parse_response(action)
        message = renderer.to_openai_message(parsed)
        for call in parsed.get("unparsed_tool_calls", []):
            message.setdefault("tool_calls", []).append(
                {"function": {"name": "", "arguments": call.raw_text}}
            )
        await game.step(message)
        if not game.done and (prompt := self._prompt()).length > self._room:
            await game.run_out()
        episode = game.episode
        totals = {**episode.metrics, **episode.components, "success": float(bool(episode.success))}
        return types.StepResult(
            reward=episode.turns[-1].reward,
            episode_done=game.done,
            next_observation=tinker.ModelInput.empty() if game.done else prompt,
            next_stop_condition=renderer.get_stop_sequences(),
            metrics=totals if game.done else {},
        )

    def _prompt(self) -> tinker.ModelInput:
        context, prefix = self.game.context, []
        if tools := self.game.episode.tools:
            system = ""
            if context and context[0]["role"] == "system":
                system, context = text_of(context[0]), context[1:]
            prefix = self._renderer.create_conversation_prefix_with_tools(
                openai_tools_to_tinker(tools), system
            )
        return self._renderer.build_generation_prompt([*prefix, *openai_messages_to_tinker(context)])


@dataclass
class GroupBuilder(types.EnvGroupBuilder):
    games: Games
    task_id: str
    size: int
    renderer: renderers.Renderer
    max_prompt_tokens: int | None
    _made: list[Env] = field(default_factory=list)

    async def make_envs(self) -> Sequence[Env]:
        envs = [
            Env(Game(self.games, self.task_id), self.renderer, self.max_prompt_tokens)
            for _ in range(self.size)
        ]
        self._made += envs
        return envs

    def rollout_strategy(self) -> RetryOnFailure:
        return RetryOnFailure()

    async def cleanup(self) -> None:
        made, self._made = self._made, []
        await asyncio.gather(*(env.game.close() for env in made))

    def logging_tags(self) -> list[str]:
        return [str(self.games.settings.name)]


@dataclass
class Dataset(types.RLDataset):
    groups: list[GroupBuilder]
    batch_size: int

    def get_batch(self, index: int) -> Sequence[GroupBuilder]:
        return self.groups[index * self.batch_size : (index + 1) * self.batch_size]

    def __len__(self) -> int:
        return math.ceil(len(self.groups) / self.batch_size)


@chz.chz
class DatasetBuilder(types.RLDatasetBuilder):
    """One shuffled pass over the train split, and the test split if there is one."""

    env: str
    model_name_for_tokenizer: str
    renderer_name: str
    batch_size: int
    group_size: int
    max_prompt_tokens: int | None = None
    seed: int = 0
    settings: dict[str, Any] = chz.field(default_factory=dict)
    """The keys of a config's `[env]` table."""

    async def __call__(self) -> tuple[Dataset, Dataset | None]:
        games = Games(self.env, self.seed, **self.settings)
        renderer = renderers.get_renderer(self.renderer_name, get_tokenizer(self.model_name_for_tokenizer))

        async def dataset(split: str, size: int) -> Dataset:
            ids = await games.task_ids(split)
            random.Random(self.seed).shuffle(ids)
            groups = [GroupBuilder(games, task_id, size, renderer, self.max_prompt_tokens) for task_id in ids]
            return Dataset(groups, self.batch_size)

        test = await dataset("test", 1) if await games.has_split("test") else None
        return await dataset("train", self.group_size), test
