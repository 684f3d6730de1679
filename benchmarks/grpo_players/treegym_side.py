"""treegym's side of the GRPO benchmark: `train` as a user calls it. It prints one line of JSON."""

import json
import sys
from pathlib import Path

from grpo_task import peak_gigabytes, prompt_of

from treegym_trainer import train

if __name__ == "__main__":
    step = json.loads(sys.argv[1])
    train(
        Path(__file__).parent.parent / "paced",
        tasks=[{"prompt": prompt_of(step["prompt"])}],
        model={"name": step["model"], "dtype": step["dtype"], "device": "cpu"},
        max_tokens=step["reply"],
        steps=step["steps"],
        batch=1,
        rollouts=step["replies"],
        out="run",
    )
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    result = {
        "seconds": [row["sample_seconds"] + row["update_seconds"] for row in rows],
        "reply_tokens": [row["trained_tokens"] / step["replies"] for row in rows],
        "prompt_tokens": (rows[0]["raw_tokens"] - rows[0]["trained_tokens"]) / step["replies"],
        "peak": peak_gigabytes(),
    }
    print(json.dumps(result))
