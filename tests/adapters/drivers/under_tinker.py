"""Runs in tinker-cookbook's environment: its own group rollout, with a script in place of the service."""

import asyncio
import json
import pickle
import sys

from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
from tinker_cookbook.rl.data_processing import trajectory_to_data
from tinker_cookbook.rl.rollouts import do_group_rollout
from tinker_cookbook.tokenizer_utils import get_tokenizer

from treegym.adapters.tinker import DatasetBuilder

model, flaky, _ = sys.argv[1:]
tokenizer = get_tokenizer(model)


class Script(TokenCompleter):
    def __init__(self, replies):
        self.replies, self.sampled, self.prompts = list(replies), [], []

    async def __call__(self, model_input, stop, *, max_tokens=None):
        # Letter by letter, which encoding the text again would not give.
        ids = [tokenizer.encode(letter)[0] for letter in self.replies.pop(0)] + [tokenizer.eos_token_id]
        self.sampled += ids
        self.prompts.append(tokenizer.decode(model_input.to_ints()))
        return TokensWithLogprobs(ids, [-0.5] * len(ids))


async def play(env, task_id, *replies, **others):
    train, _ = await DatasetBuilder(
        env=env,
        model_name_for_tokenizer=model,
        renderer_name="qwen3_instruct",
        batch_size=8,
        group_size=1,
        **others,
    )()
    (builder,) = [group for group in train.get_batch(0) if group.task_id == task_id]
    policy = Script(replies)
    group = await do_group_rollout(pickle.loads(pickle.dumps(builder)), policy)
    trained = [
        token
        for datum in trajectory_to_data(group.trajectories_G[0], 1.0)
        for token, mask in zip(
            datum.loss_fn_inputs["target_tokens"].data, datum.loss_fn_inputs["mask"].data, strict=True
        )
        if mask
    ]
    return {
        "reward": group.get_total_rewards()[0],
        "errors": [error.error_message for error in group.rollout_errors],
        "trained": trained,
        "sampled": policy.sampled,
        "prompts": policy.prompts,
    }


async def main():
    lake = {"tasks": [{"id": "small", "desc": "SF FG"}]}
    call = '<tool_call>\n{"name": "add", "arguments": {"n": 5}}\n</tool_call>'
    result = {
        "lake": await play("frozenlake", "small", "Right", "Down", settings=lake),
        "tools": await play(flaky, "tools", call, "."),
        "once": await play(flaky, "once", "a", "b", "c"),
        "short": await play(flaky, "fine", "word " * 40, max_prompt_tokens=30),
    }
    print(json.dumps(result))


asyncio.run(main())
