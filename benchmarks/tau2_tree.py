"""The recorded tau2 airline episodes as a tree, against one row for each turn and one for each episode."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks import tree_setup as setup
from benchmarks.harness import Figure
from benchmarks.tree import against
from treegym_trainer.models.devices import pick_dtype
from treegym_trainer.models.loading import load_tokenizer
from treegym_trainer.tree import TokenTree

EPISODES = Path(__file__).parents[2] / "shared" / "data" / "tau2_airline" / "episodes.jsonl"
# The recordings leave out their system message, the airline's policy. This is its length in SmolLM2's tokens.
POLICY_TOKENS = 1775


def run(quick: bool) -> Iterator[Figure]:
    if not EPISODES.exists():
        yield Figure("tau2 episodes", float("nan"), note="not run: the recorded episodes are missing")
        return
    turns, episodes = _tau2(limit=1 if quick else None)
    baselines = {"one row per turn": setup.rows_of(turns), "one row per episode": episodes}
    dtype = pick_dtype("auto", torch.device("cpu"))
    yield from against(f"{len(episodes)} tau2 episodes", setup.TINY, dtype, turns, baselines)


def _tau2(limit: int | None) -> tuple[TokenTree, list[setup.Row]]:
    """The agent's turns as a tree, and the same trained tokens as one row for each episode."""
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids: dict[int, int] = {}  # renumbered for the small model's vocabulary, which keeps what is shared

    def encode(text: str) -> list[int]:
        return [ids.setdefault(token, len(ids)) for token in tokenizer.encode(text)]

    sequences, starts, episodes = [], [], []
    for line in EPISODES.read_text(encoding="utf-8").splitlines()[:limit]:
        context, trained = list(range(POLICY_TOKENS)), []
        for message in json.loads(line)["messages"]:
            calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or []]
            context = context + encode(f"<|im_start|>{message['role']}\n")
            start = len(context)
            context = context + encode("".join([message["content"] or "", *calls, "<|im_end|>\n"]))
            if message["role"] == "assistant":
                sequences.append(context)
                starts.append(start)
                trained += list(range(start, len(context)))
        episodes.append((np.array(sequences[-1]), np.array(trained)))
    return TokenTree(sequences, starts), episodes
