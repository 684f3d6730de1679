"""Runs in TRL's environment: a step on FrozenLake, then rollouts of the given environments."""

import json
import sys

import torch
from trl import GRPOConfig, GRPOTrainer

from treegym import UserError
from treegym.adapters.trl import Environment

model, flaky, out = sys.argv[1:]
options = {"prompt": "short", "agent_max_steps": 2, "train_tasks": 4, "test_tasks": 1}
lake, seen, sampled = Environment("frozenlake", options=options), {}, []


def rollout(prompts, trainer):
    seen.update(lake.rollout(prompts, trainer))
    return dict(seen)


def length(completion_ids, **_):
    """A random model never reaches the goal, so this gives the step a gradient."""
    return [float(sum(ids) % 7) for ids in completion_ids]


class Trainer(GRPOTrainer):
    def _generate_single_turn(self, *arguments):
        result = super()._generate_single_turn(*arguments)
        sampled.append(result[0])
        return result


config = GRPOConfig(
    out,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=3,
    max_steps=1,
    learning_rate=1e-3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(model, [lake.reward, length], config, train_dataset=lake.dataset(), rollout_func=rollout)
before = [parameter.detach().clone() for parameter in trainer.model.parameters()]
trainer.train()
tokenizer = trainer.processing_class
result = {
    "changed": not all(map(torch.equal, before, trainer.model.parameters())),
    "log": trainer.state.log_history[0],
    "sampled": list(sampled),
    "completions": seen["completion_ids"],
    "masks": seen["env_mask"],
    "text": tokenizer.decode(seen["prompt_ids"][0] + seen["completion_ids"][0]),
    "messages": seen["episode"][0].messages,
}
failing = Environment(flaky).rollout(["fine", "broken"], trainer)
result["failing"] = {key: failing[key] for key in ("episode_reward", "env_mask")}
short = Environment(flaky, max_length=len(failing["prompt_ids"][0]) + 4).rollout(["fine"], trainer)
result["short"] = short["episode"][0].stop_reason
try:
    Environment("frozenlake", options=options | {"context": "current"}).rollout(
        lake.dataset()["prompt"][:1], trainer
    )
except UserError as error:
    result["replaced"] = str(error)
print(json.dumps(result))
