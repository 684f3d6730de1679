"""Steps a minute with a slow environment: sampling ahead by a staleness of 1 and 2, against waiting."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure
from treegym_trainer import train

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _steps_a_minute(staleness: int, steps: int, seconds: float, max_tokens: int) -> float:
    """Over the whole run: filling the pipeline at its start counts against sampling ahead."""
    with tempfile.TemporaryDirectory() as out:
        train(
            Path(__file__).parent / "paced",
            tasks=[{"prompt": f"Tell me about the number {number}."} for number in range(steps)],
            options={"seconds": seconds},
            model=_MODEL,
            max_tokens=max_tokens,
            steps=steps,
            batch=1,
            rollouts=8,
            staleness=staleness,
            settings={"train.checkpoint_every": steps, "train.optimizer.learning_rate": 1e-6},
            out=out,
        )
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    return 60 * steps / sum(row["sample_seconds"] + row["update_seconds"] for row in rows)


def run(quick: bool) -> Iterator[Figure]:
    steps, seconds, max_tokens = (2, 0.5, 2) if quick else (9, 6.0, 8)
    waiting = _steps_a_minute(0, steps, seconds, max_tokens)
    note = f"SmolLM2-135M, {steps} steps of 8 replies of {max_tokens} tokens, {seconds:g} s to grade each"
    for staleness in (2,) if quick else (1, 2):
        ahead = _steps_a_minute(staleness, steps, seconds, max_tokens)
        name = f"Asynchronous, staleness {staleness}"
        yield Figure(name, ahead, waiting, "synchronous", "steps/min", ahead / waiting, ">= 1.5", note)
