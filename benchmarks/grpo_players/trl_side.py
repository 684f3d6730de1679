"""TRL's side of the GRPO benchmark. It runs in TRL's own environment, and prints one line of JSON."""

import json
import sys
import time
from typing import Any

from datasets import Dataset
from grpo_task import peak_gigabytes, prompt_of, reward_of
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *arguments: Any, **others: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *arguments: Any, **others: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def measure(step: dict[str, Any]) -> dict[str, Any]:
    lengths = []

    def reward(completions: list[str], completion_ids: list[list[int]], **others: Any) -> list[float]:
        lengths.append(sum(map(len, completion_ids)) / len(completion_ids))
        return [reward_of(text) for text in completions]

    blocks = step["replies"] * (2 + (step["prompt"] + step["reply"]) // 32)
    config = GRPOConfig(
        use_cpu=True,
        bf16=step["dtype"] == "bfloat16",
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        gradient_checkpointing=False,
        beta=0.0,
        optim="adamw_torch_fused",
        num_generations=step["replies"],
        max_completion_length=step["reply"],
        per_device_train_batch_size=step["micro_batch"],
        gradient_accumulation_steps=step["replies"] // step["micro_batch"],
        use_transformers_continuous_batching=step["continuous"],
        transformers_continuous_batching_config={
            "block_size": 32,
            "num_blocks": blocks,
            "max_batch_tokens": 1024,
        },
        max_steps=step["steps"],
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompt, clock = prompt_of(step["prompt"]), Clock()
    # The first step only warms up and is not counted, so it may be short.
    dataset = Dataset.from_dict({"prompt": [prompt_of(8)] + [prompt] * (step["steps"] - 1)})
    trainer = GRPOTrainer(step["model"], reward, config, train_dataset=dataset, callbacks=[clock])
    trainer.train()
    return {
        "seconds": clock.seconds,
        "reply_tokens": lengths,
        "prompt_tokens": len(trainer.processing_class(prompt)["input_ids"]),
        "peak": peak_gigabytes(),
    }


def tune(step: dict[str, Any]) -> dict[str, Any]:
    """Sampling and training do not affect each other's speed, so each setting is varied alone."""

    def seconds(micro_batch: int, continuous: bool) -> float:
        return measure(step | {"micro_batch": micro_batch, "continuous": continuous, "steps": 2})["seconds"][
            1
        ]

    best, size = min((seconds(size, False), size) for size in step["try"])
    try:
        continuous = seconds(size, True) < best
        sampler = "continuous batching" if continuous else "generate (continuous batching was slower)"
    except Exception as error:
        continuous, sampler = False, f"generate (continuous batching raised {type(error).__name__})"
    summary = f"micro-batches of {size}, {sampler}, no checkpointing, no reference model"
    return {"fastest": {"micro_batch": size, "continuous": continuous}, "summary": summary}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps(tune(given) if "try" in given else measure(given)))
