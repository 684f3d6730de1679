"""Tiny random checkpoints that hold more than a language model, laid out as the published ones are."""

import json
from pathlib import Path

from tests.support.tiny import tiny_config

_VISION = {"hidden_size": 16, "intermediate_size": 16}
_PARTS = {
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
}
PREPROCESSOR = json.dumps({"do_resize": True, "patch_size": 2})


def save_composite(folder, architecture, vocab_size=259, tied=True):
    """Write "qwen3_5" or "gemma3" in bf16, with a vision tower and a preprocessor's config."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, vision = _PARTS[architecture]
    config = AutoConfig.for_model(
        architecture,
        text_config=tiny_config(text, vocab_size=vocab_size, tie_word_embeddings=tied).to_dict(),
        vision_config=_VISION | vision,
        tie_word_embeddings=tied,
        **({"mm_tokens_per_image": 4} if architecture == "gemma3" else {}),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    if architecture == "qwen3_5":  # no class of transformers has its multi-token prediction layers
        path = Path(folder) / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors | {"mtp.fc.weight": torch.eye(4).bfloat16()}, path, {"format": "pt"})
    (Path(folder) / "preprocessor_config.json").write_text(PREPROCESSOR)
    return str(folder)
