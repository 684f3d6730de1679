"""The models, trees, baselines and FLOP counts that the tree benchmarks share.

Weights are random: speed does not depend on their values. The baselines get every saving that needs no
tree: fused attention, the same precision, and logits only where a token is trained.
"""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import REPEATS
from treegym_trainer.tree import TokenTree, TreeRunner, tree_logprobs


def _shape(
    kind: str, layers: int, width: int, mlp: int, heads: tuple[int, int, int], ids: int
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": ids,
    }


def _qwen3_5(layers: int, width: int, ids: int, head: int = 128) -> dict[str, Any]:
    """Qwen3.5-0.8B's proportions. Three layers in four have linear attention."""
    heads = width // head
    return _shape(
        "qwen3_5_text", layers, width, 7 * width // 2, (heads, max(1, heads // 4), 2 * head), ids
    ) | {
        "linear_num_key_heads": 2 * heads,
        "linear_num_value_heads": 2 * heads,
        "linear_key_head_dim": head,
        "linear_value_head_dim": head,
    }


SHAPES = {
    "SmolLM2-135M": _shape("llama", 30, 576, 1536, (9, 3, 64), 49152),
    "Qwen3-1.7B": _shape("qwen3", 28, 2048, 6144, (16, 8, 128), 151936),
    "4 layers of SmolLM2": _shape("llama", 4, 576, 1536, (9, 3, 64), 8192),
    "2 layers of width 64": _shape("llama", 2, 64, 192, (2, 2, 32), 4096),
    "8 layers of Qwen3.5-0.8B": _qwen3_5(8, 1024, 8192),
    "4 layers of Qwen3.5 at width 256": _qwen3_5(4, 256, 4096),
    "4 layers of Qwen3.5 at width 64": _qwen3_5(4, 64, 4096, head=16),
    "4 layers of BLOOM": _shape("bloom", 4, 512, 2048, (8, 8, 64), 8192),
}
TINY_HYBRID = "4 layers of Qwen3.5 at width 64"
TINY = "2 layers of width 64"


def random_model(shape: str, device: str = "cpu") -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=True, max_position_embeddings=40960)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        parameter.grad = torch.zeros_like(parameter)  # as in any step but a run's first micro-batch
        if name.endswith(("A_log", "dt_bias")):  # a fresh model's states fade at once, which hides faults
            parameter.data.uniform_(-3, 0)
    return model


def _tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(4096), k=count)


def fan(prompt: int, branches: int, reply: int) -> TokenTree:
    rng = random.Random(0)
    shared = _tokens(rng, prompt)
    return TokenTree([shared + _tokens(rng, reply) for _ in range(branches)], [prompt] * branches)


def multi_turn(prompt: int, turns: int, observation: int, reply: int) -> TokenTree:
    """Two replies are sampled at every turn, and each is carried on. There is one sequence for each reply."""
    rng = random.Random(0)
    contexts, sequences = [_tokens(rng, prompt)], []
    for _ in range(turns):
        replied = [context + _tokens(rng, reply) for context in contexts for _ in range(2)]
        sequences += replied
        contexts = [sequence + _tokens(rng, observation) for sequence in replied]
    return TokenTree(sequences, [len(sequence) - reply for sequence in sequences])


def ragged(prompt: int, turns: int) -> TokenTree:
    """Turns of 2 to 24 tokens, each after one of the eight before it: many short runs of keys."""
    rng = random.Random(0)
    sequences, starts = [_tokens(rng, prompt)], []
    for _ in range(turns):
        context = rng.choice(sequences[-8:])
        sequences.append(context + _tokens(rng, rng.randint(2, 24)))
        starts.append(len(context))
    return TokenTree(sequences[1:], starts)


def unshared(count: int, length: int) -> TokenTree:
    """Equal lengths, so that a padded batch wastes nothing."""
    rng = random.Random(0)
    return TokenTree([[first, *_tokens(rng, length - 1)] for first in range(count)], [length // 2] * count)


# A sequence, and the indices of its trained tokens.
Row = tuple[np.ndarray, np.ndarray]


def rows_of(tree: TokenTree) -> list[Row]:
    return [(s, np.arange(start, len(s))) for s, start in zip(tree.sequences, tree.starts, strict=True)]


def tree_step(runner: TreeRunner, tree: TokenTree) -> None:
    """Building the tree is part of what is timed."""
    runner.backward(TokenTree(tree.sequences, tree.starts), lambda _, logprobs, __: -logprobs.sum())


def function_step(model: Any, dtype: torch.dtype, tree: TokenTree) -> None:
    """Through `tree_logprobs`, which gives every token's log-probability."""
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        logprobs = tree_logprobs(model, [sequence.tolist() for sequence in tree.sequences])
    (-torch.cat(logprobs).sum()).backward()


def _backward(model: Any, dtype: torch.dtype, tokens: Any, trained: Any, **inputs: Tensor) -> None:
    ids, places = torch.tensor(tokens, device=model.device), torch.tensor(trained, device=model.device)
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        logits = model(input_ids=ids, logits_to_keep=places - 1, use_cache=False, **inputs).logits
    labels = ids[:, places].flatten()
    torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="sum").backward()


def one_at_a_time(model: Any, dtype: torch.dtype, rows: list[Row]) -> None:
    for tokens, trained in rows:
        _backward(model, dtype, tokens[None], trained)


def padded(model: Any, dtype: torch.dtype, rows: list[Row]) -> None:
    """One batch of rows that have one length and one start."""
    _backward(model, dtype, np.stack([tokens for tokens, _ in rows]), rows[0][1])


def packed(model: Any, dtype: torch.dtype, rows: list[Row]) -> None:
    """One row, which transformers keeps apart by its positions."""
    offsets = np.cumsum([0, *(len(tokens) for tokens, _ in rows[:-1])])
    trained = np.concatenate([row[1] + offset for row, offset in zip(rows, offsets, strict=True)])
    positions = torch.cat([torch.arange(len(tokens), device=model.device) for tokens, _ in rows])
    _backward(
        model, dtype, np.concatenate([row[0] for row in rows])[None], trained, position_ids=positions[None]
    )


def _flops(config: Any, positions: np.ndarray, outputs: int, last_mlp: int) -> float:
    """Matrix products, forward and backward, with nothing recomputed and no masked pair counted."""
    width, layers, tokens = config.hidden_size, config.num_hidden_layers, len(positions)
    query, key = (n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads))
    linear = (getattr(config, "layer_types", None) or []).count("linear_attention")
    projections = 2 * width * (query + key) * (layers - linear) * tokens
    attention = 2 * query * (layers - linear) * int((positions + 1).sum())
    if linear:  # Qwen3.5: attention has a gate, and the delta rule reads its state twice and writes it once
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        projections += width * (query * (layers - linear) + (2 * keys + 3 * values) * linear) * tokens
        attention += 3 * values * config.linear_key_head_dim * linear * tokens
    mlp = 3 * width * config.intermediate_size * ((layers - 1) * tokens + last_mlp)
    return 6.0 * (projections + attention + mlp + width * config.vocab_size * outputs)


def tree_flops(config: Any, tree: TokenTree) -> float:
    """Only the work that the tree really does, which leaves out most of the last layer's MLP."""
    outputs = len(np.unique(tree.work.sources))
    return _flops(config, tree.work.layout.positions, outputs, outputs)


def row_flops(config: Any, rows: list[Row]) -> float:
    return sum(_flops(config, np.arange(len(tokens)), len(trained), len(tokens)) for tokens, trained in rows)


def medians(*works: Callable[[], object], repeats: int = REPEATS) -> list[float]:
    """Seconds for each. They take turns, so that a drift in the machine's speed falls on all alike."""

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def products(dtype: torch.dtype, device: str = "cpu", size: int = 2048) -> tuple[Callable[[], object], float]:
    """Some large square matrix products to be timed, and their FLOPs."""
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)
    torch.mm(left, right, out=out)
    return lambda: [torch.mm(left, right, out=out) for _ in range(9)], 9 * 2 * size**3
