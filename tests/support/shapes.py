"""The `config.json` of the models that the recipes name, whose weights are too large to test with."""

import os
from functools import cache
from unittest.mock import patch

from transformers import AutoConfig

from treegym.config.loader import load_config
from treegym.system.home import home
from treegym_trainer.config import TrainConfig
from treegym_trainer.planning import for_run
from treegym_trainer.planning.machine import described

H100 = int(79.6 * 2**30)
_shape = cache(for_run.read_shape)

_QWEN3 = {"model_type": "qwen3", "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "tie_word_embeddings",
)
_QWEN3_5 = {"model_type": "qwen3_5_text", "num_key_value_heads": 2, "linear_num_value_heads": 16}
_MODELS = {
    "four layers of Qwen3.5-0.8B": ((4, 1024, 3584, 8, True), _QWEN3_5),
    "Qwen/Qwen3-1.7B": ((28, 2048, 6144, 16, True), _QWEN3),
    "four layers of Qwen3-1.7B": ((4, 2048, 6144, 16, True), _QWEN3),
    "Qwen/Qwen3-4B": ((36, 2560, 9728, 32, True), _QWEN3),
    "Qwen/Qwen3-4B-Instruct-2507": ((36, 2560, 9728, 32, True), _QWEN3 | {"max_position_embeddings": 262144}),
    "Qwen/Qwen3-8B": ((36, 4096, 12288, 32, False), _QWEN3),
    "Qwen/Qwen2.5-3B-Instruct": (
        (36, 2048, 11008, 16, True),
        {"model_type": "qwen2", "num_key_value_heads": 2, "max_position_embeddings": 32768},
    ),
}


@cache
def config_folder(name):
    """A folder that holds only that model's `config.json`."""
    sizes, rest = _MODELS[name]
    config = AutoConfig.for_model(**rest, **dict(zip(_KEYS, sizes, strict=True)), vocab_size=151936)
    folder = home() / "tests" / "shapes" / name
    folder.mkdir(parents=True, exist_ok=True)
    config.to_json_file(own := folder / str(os.getpid()))
    own.replace(folder / "config.json")
    return str(folder)


def planner(name, gpus=1, context=None, settings=None, free=H100, config=None):
    overrides, model = {"model.context_length": context}, config_folder(name)
    loaded = load_config(TrainConfig, None, overrides, model=model, settings=settings, config=config)
    with patch.object(for_run, "read_shape", _shape):
        return for_run.planner_for(loaded, described(loaded, gpus, free), vllm_can_start=True)
