"""An environment as a verl agent loop.

An episode is one sequence, joined by verl's own token builder. verl cannot leave an episode out of its group,
so a failed one is played again, and one that keeps failing stops the run.
"""

import contextlib
import logging
from os import PathLike
from typing import Any
from uuid import uuid4

from omegaconf import OmegaConf
from pydantic import ValidationError
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.tools.schemas import OpenAIFunctionToolSchema
from verl.utils.profiler import simple_timer

from treegym.adapters.games import Game, Games, submit
from treegym.errors import EpisodeFailure, RunError, UserError
from treegym_sdk import Message, assistant, user

logger = logging.getLogger(__name__)

__all__ = ["AgentLoop", "rows"]

_ATTEMPTS = 3


def rows(
    env: str | PathLike[str], split: str = "train", agent_name: str = "treegym", **settings: Any
) -> list[dict[str, Any]]:
    """The rows of verl's data file. Their prompt is a placeholder: the real one comes from the episode."""
    return [
        {
            "data_source": str(env),
            "agent_name": agent_name,
            "prompt": [user(task_id)],
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": index, "task_id": task_id},
        }
        for index, task_id in enumerate(submit(Games(env, **settings).task_ids(split)).result())
    ]


class AgentLoop(AgentLoopBase):
    """`env` and `settings` come from verl's agent loop file: `seed`, and the keys of an `[env]` table."""

    def __init__(self, *arguments: Any, env: str, settings: Any = None, **others: Any) -> None:
        super().__init__(*arguments, **others)
        given: Any = OmegaConf.to_container(OmegaConf.create(settings or {}), resolve=True)
        self._games = Games(env, **given)
        self._parser = ToolParser.get_tool_parser(self.rollout_config.multi_turn.format, self.tokenizer)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        task_id = (row.get("extra_info") or {}).get("task_id")
        if task_id is None:
            raise UserError("A row has no extra_info.task_id. Make the data with treegym.adapters.verl.rows.")
        for failures in range(_ATTEMPTS):
            game = Game(self._games, str(task_id))
            try:
                output = await self._play(game, sampling_params)
            except EpisodeFailure as failure:
                logger.warning(f"Task {task_id} failed (attempt {failures + 1} of {_ATTEMPTS}): {failure}")
            else:
                scores = {"success": float(bool(game.episode.success)), "failed_attempts": failures}
                output.extra_fields["reward_extra_info"] = scores
                return output
            finally:
                await game.close()
        raise RunError(f"Task {task_id} failed {_ATTEMPTS} times in a row. {game.episode.failure_detail}")

    async def _play(self, game: Game, sampling: dict[str, Any]) -> AgentLoopOutput:
        await game.start()
        tools, room = game.episode.tools or None, self.rollout_config.response_length
        if tools and self._parser.stop_token_ids:
            stops = [*(sampling.get("stop_token_ids") or []), *self._parser.stop_token_ids]
            sampling = {**sampling, "stop_token_ids": stops}
        ids = await self.ct_build_initial_tokens(game.context, tools=tools)
        mask: list[int] = []
        logprobs: list[float] | None = [] if sampling.get("logprobs") else None
        request, metrics, extra = uuid4().hex, dict[str, Any](), dict[str, Any]()
        while not game.done:
            with simple_timer("generate_sequences", metrics):
                sampled = await self.server_manager.generate(
                    request_id=request,
                    prompt_ids=ids,
                    sampling_params={**sampling, "max_tokens": room - len(mask)},
                )
            # The oldest weights are the first turn's, and the newest the last's.
            extra = sampled.extra_fields | {key: extra[key] for key in extra.keys() & {"min_global_steps"}}
            merged, mask, logprobs = await self.ct_merge_assistant_token(
                ids, sampled.token_ids, mask, logprobs, None if logprobs is None else sampled.log_probs
            )
            ids = merged.token_ids
            with simple_timer("tool_calls", metrics):
                await game.step(await self._read(sampled.token_ids, tools))
            if game.done:
                break
            added, context = game.added(), game.context
            merged, longer_mask, longer_logprobs = await self.ct_merge_context_msg(
                context[: len(context) - len(added)], context, ids, mask, logprobs, tools=tools
            )
            if len(longer_mask) >= room:
                await game.run_out()
            else:
                ids, mask, logprobs = merged.token_ids, longer_mask, longer_logprobs
        start, turns = len(ids) - len(mask), game.episode.turns
        return AgentLoopOutput(
            prompt_ids=ids[:start],
            response_ids=ids[start:],
            response_mask=mask,
            response_logprobs=logprobs,
            reward_score=game.episode.reward,
            num_turns=2 * len(turns),
            metrics=metrics,
            extra_fields=extra | {"turn_scores": [turn.reward for turn in turns], "tool_rewards": []},
        )

    async def _read(self, ids: list[int], tools: list[dict[str, Any]] | None) -> Message:
        if not tools:
            return assistant(self.tokenizer.decode(ids, skip_special_tokens=True))
        schemas = []
        for tool in tools:
            with contextlib.suppress(ValidationError):  # they only help a parser to type the arguments
                schemas.append(OpenAIFunctionToolSchema.model_validate(tool))
        text, calls = await self._parser.extract_tool_calls(ids, schemas)
        return {
            **assistant(text.removesuffix(self.tokenizer.eos_token).strip()),
            "tool_calls": [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls],
        }
