"""The `config.json` of the models that the recipes name, whose weights are too large to test with."""

from transformers import AutoConfig

_QWEN3 = {"model_type": "qwen3", "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "tie_word_embeddings",
)
_MODELS = {
    "Qwen/Qwen3-1.7B": ((28, 2048, 6144, 16, True), _QWEN3),
    "Qwen/Qwen3-4B": ((36, 2560, 9728, 32, True), _QWEN3),
    "Qwen/Qwen3-4B-Instruct-2507": ((36, 2560, 9728, 32, True), _QWEN3 | {"max_position_embeddings": 262144}),
    "Qwen/Qwen3-8B": ((36, 4096, 12288, 32, False), _QWEN3),
    "Qwen/Qwen2.5-3B-Instruct": (
        (36, 2048, 11008, 16, True),
        {"model_type": "qwen2", "num_key_value_heads": 2, "max_position_embeddings": 32768},
    ),
}


def config_folder(name, parent):
    """A folder under `parent` that holds only that model's `config.json`."""
    sizes, rest = _MODELS[name]
    config = AutoConfig.for_model(**rest, **dict(zip(_KEYS, sizes, strict=True)), vocab_size=151936)
    config.save_pretrained(folder := parent / name.partition("/")[2])
    return str(folder)
