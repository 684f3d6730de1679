"""Runs in verl's environment: its own config and `AgentLoopWorker`, with a script in place of the server."""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np
from hydra import compose, initialize_config_module
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker
from verl.workers.rollout.replica import TokenOutput

from treegym import RunError
from treegym.adapters.verl import rows

model, flaky, out = sys.argv[1:]
lake = {"tasks": [{"desc": "SF FG"}], "options": {"prompt": "short"}}
target = "treegym.adapters.verl.AgentLoop"
loops = Path(out, "loops.yaml")
loops.write_text(
    json.dumps(
        [
            {"name": "treegym", "_target_": target, "env": "frozenlake", "settings": lake},
            {"name": "flaky", "_target_": target, "env": flaky},
        ]
    )
)
with initialize_config_module("verl.trainer.config", version_base=None):
    overrides = [
        f"model.path='{model}'",
        "rollout.name=vllm",
        "rollout.calculate_log_probs=true",
        f"rollout.agent.agent_loop_config_path='{loops}'",
    ]
    config = compose("ppo_trainer", [f"actor_rollout_ref.{line}" for line in overrides])


class Server:
    def __init__(self):
        self.script, self.sampled = [], []

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        # Letter by letter, which encoding the text again would not give.
        ids = [tokenizer.encode(letter)[0] for letter in self.script.pop(0)] + [tokenizer.eos_token_id]
        self.sampled += ids
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids))


async def play(row, *script):
    server.script, server.sampled = list(script), []
    columns = {}
    for name, value in (row | {"raw_prompt": row["prompt"]}).items():
        columns[name] = np.empty(1, dtype=object)
        columns[name][0] = value
    output = await worker.generate_sequences(DataProto(non_tensor_batch=columns))
    trained = output.batch["response_mask"][0].bool()
    return {
        "reward": output.batch["rm_scores"].sum().item(),
        "trained": output.batch["responses"][0][trained].tolist(),
        "logprobs": output.batch["rollout_log_probs"][0][trained].tolist(),
        "sampled": server.sampled,
        "failed_attempts": int(output.non_tensor_batch["failed_attempts"][0]),
    }


async def main():
    by_id = {row["extra_info"]["task_id"]: row for row in rows(flaky, agent_name="flaky")}
    result = {
        "lake": await play(rows("frozenlake", **lake)[0], "Right", "Down"),
        "tools": await play(
            by_id["tools"], '<tool_call>{"name": "add", "arguments": {"n": 5}}</tool_call>', "."
        ),
        "once": await play(by_id["once"], "a", "b", "c"),
    }
    try:
        await play(by_id["broken"], "a", "b", "c")
    except RunError as error:
        result["broken"] = str(error)
    print(json.dumps(result))


server = Server()
worker = AgentLoopWorker(config, server)
tokenizer = worker.tokenizer
asyncio.run(main())
