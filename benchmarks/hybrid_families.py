"""Tries every causal model of transformers that has recurrent or convolutional layers, and prints a table.

Each is built tiny and random from its default config. Its log-probabilities and gradients on a tree that is
cut into chunks are compared with those of one sequence at a time.

    python -m benchmarks.hybrid_families [MODEL_TYPE ...]
"""

import logging
import random
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.gpu_check.reference import uneven_loss
from treegym_trainer.tree import TokenTree, TreeRunner
from treegym_trainer.tree.backbone import Backbone
from treegym_trainer.tree.probe import probe

# The first pattern that matches the name of a whole-number setting gives its value.
_SIZES = {
    "vocab_size|unpadded_vocab_size": 128,
    "pad_token_id|bos_token_id|eos_token_id": 0,
    "hidden_size|lru_width": 32,
    "mamba_d_ssm": 64,
    "indexer_budget|sliding_window": 16,  # beyond the start-up check's reach, and within the trial's
    "mamba_n_heads|mamba_num_heads|num_heads": 8,
    "n_groups?|(num_expert|topk)_group|first_k_dense_replace|num_dense_layers|indexer_kv_heads": 1,
    "num_experts_per_tok(en)?": 2,
    ".*(num|routed)_(local_)?experts|.*_heads": 4,
    ".*head_dim|mamba_d_head|.*_rank|.*state_size|mamba_d_state|.*chunk_size": 8,
    ".*intermediate_size.*|router_hidden_size": 16,
}
_LAYERS = 4
_SOUND = re.compile("data2vec|gemma3n|gemma4|moss_transcribe|phi4_multimodal|whisper")
_OTHERS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def candidates() -> list[str]:
    """The model types whose code mentions such a layer, each class once, but for convolutions over sound."""
    folder = Path(transformers.__file__).parent / "models"
    found: dict[str, Any] = {}
    for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        files = (folder / model_type_to_module_name(kind)).glob("modeling_*.py")
        if any(re.search(r'nn\.Conv1d\(|"linear_attention"', file.read_text()) for file in files):
            found.setdefault(name, kind)
    return sorted(kind for kind in found.values() if not _SOUND.match(kind))


def tiny(kind: str) -> Any:
    default = AutoConfig.for_model(kind).get_text_config()
    settings: dict[str, Any] = {"initializer_range": 0.1}
    for name, value in default.to_dict().items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if size is not None and type(value) is int:
            settings[name] = size
        elif name == "num_hidden_layers":
            settings[name] = _LAYERS
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            settings[name] = (list(dict.fromkeys(value)) * _LAYERS)[:_LAYERS]  # each kind of layer
    config = type(default)(**settings | _OTHERS.get(kind, {}))
    with torch.device("meta"):
        if (size := AutoModelForCausalLM.from_config(config).num_parameters()) > 5_000_000:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # so that states fade slowly
                parameter.uniform_(-2, 0)
            elif not parameter.any():
                parameter.normal_(0, 0.1)
    return model


def error(model: Any) -> float:
    """The larger of the log-probabilities' worst error and the gradient's relative error."""
    rng = random.Random(0)
    sequences = [rng.choices(range(1, 128), k=40)]
    for cut, more in ((20, 20), (21, 2), (22, 9), (1, 5)):
        sequences.append(sequences[0][:cut] + rng.choices(range(1, 128), k=more))

    def gradient() -> torch.Tensor:
        parts = [(p * 0 if p.grad is None else p.grad).detach().flatten() for p in model.parameters()]
        model.zero_grad()
        return torch.cat(parts)

    parts = []
    for tokens in map(torch.tensor, sequences):
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        parts.append(logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0])
    expected = torch.cat(parts)
    uneven_loss(torch.arange(len(expected)), expected).backward()
    wanted = gradient()
    found = TreeRunner(model, token_budget=32).backward(TokenTree(sequences), uneven_loss).logprobs
    return max((found - expected).abs().max().item(), ((gradient() - wanted).norm() / wanted.norm()).item())


def main() -> None:
    transformers.logging.set_verbosity_error()
    logging.getLogger("treegym_trainer").setLevel(logging.ERROR)
    rows: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for kind in sys.argv[1:] or candidates():
        try:
            model = tiny(kind)
            support = probe(Backbone(model))
            how = "As a padded batch" if support.padded else "One sequence at a time"
            reason = re.sub(r"its \w+ layers cannot", "its layers cannot", support.reason or "")
            rows[how if reason else "On a tree", reason][kind] = error(model)
        except Exception as failure:
            rows["Not tried", f"{failure!r:.200}"][kind] = float("nan")
    print(f"transformers {transformers.__version__}\n\n| Runs | Model types | Largest error | Because |")
    print("| --- | --- | --- | --- |")
    for (how, reason), errors in sorted(rows.items(), key=lambda row: (bool(row[0][1]), row[0])):
        print(f"| {how} | {', '.join(errors)} | {max(errors.values()):.0e} | {reason} |")
    sys.exit(not all(value <= 1e-4 for errors in rows.values() for value in errors.values()))


if __name__ == "__main__":
    main()
