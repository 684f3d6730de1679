"""A whole GRPO step (sample, score, update) against TRL's `GRPOTrainer`, in time and peak memory.

Each side is a whole program in a process of its own, with the same weights, dtype and threads. Weights are
random, so every reply runs to its full length. TRL's fastest settings are found by trying them, on the
same step with a few of the layers.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import REPEATS, Figure
from benchmarks.peers import peer_python
from benchmarks.tree_setup import SHAPES
from treegym_trainer.models.devices import pick_dtype
from treegym_trainer.models.loading import load_tokenizer

_PLAYERS = Path(__file__).parent / "grpo_players"
_REPLIES = 16
# More tokens than this in one of TRL's micro-batches do not fit in 24 GB.
_MOST_TOKENS = 4500


def run(quick: bool) -> Iterator[Figure]:
    trl = peer_python("trl", ["trl==1.20.0", f"transformers=={transformers.__version__}"], torch=True)
    dtype = str(pick_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
    cases = [(64, 4, None)] if quick else [(1024, 32, ">= 8"), (64, 128, "> 1")]
    with tempfile.TemporaryDirectory() as scratch:
        narrow = {"hidden_size": 72, "intermediate_size": 128, "num_hidden_layers": 1} if quick else {}
        model = _save_model(Path(scratch, "whole"), narrow)
        shallow = _save_model(Path(scratch, "shallow"), {"num_hidden_layers": 3} | narrow)
        for prompt, reply, target in cases:
            step = {
                "prompt": prompt,
                "replies": _REPLIES,
                "reply": reply,
                "dtype": dtype,
                "steps": 1 + REPEATS,
            }
            sizes = [size for size in (1, 4, 16) if size * (prompt + reply) <= _MOST_TOKENS]
            tuned = _play(trl, "trl_side", step | {"model": shallow, "try": sizes[-1:] if quick else sizes})
            theirs = _play(trl, "trl_side", step | {"model": model, **tuned["fastest"]})
            ours = _play(sys.executable, "treegym_side", step | {"model": model})
            for result in (ours, theirs):
                if min(result["reply_tokens"]) < 0.9 * reply or result["prompt_tokens"] != prompt:
                    raise RuntimeError(f"A side did not do the whole step: {result}")

            name = f"{prompt:,} + {_REPLIES}×{reply}"
            own, peer = (statistics.median(result["seconds"][1:]) for result in (ours, theirs))
            settings = f"{dtype}, {torch.get_num_threads()} threads; TRL's fastest: {tuned['summary']}"
            yield Figure(f"GRPO step, {name}", own, peer, "TRL", "s", peer / own, target, settings)
            own, peer = ours["peak"], theirs["peak"]
            limit = None if quick else "<= 1"
            note = "whole process; ours includes saving a checkpoint and the model"
            yield Figure(f"Peak memory, {name}", own, peer, "TRL", "GB", own / peer, limit, note)


def _save_model(folder: Path, changes: dict[str, int]) -> str:
    torch.manual_seed(0)
    shape = SHAPES["SmolLM2-135M"] | changes
    config = AutoConfig.for_model(**shape, tie_word_embeddings=True, eos_token_id=2, pad_token_id=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return str(folder)


def _play(python: Path | str, side: str, step: dict[str, Any]) -> dict[str, Any]:
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [str(python), str(_PLAYERS / f"{side}.py"), json.dumps(step)]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(command, cwd=scratch, env=offline, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{side} ended with code {done.returncode}:\n{done.stderr[-3000:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))
