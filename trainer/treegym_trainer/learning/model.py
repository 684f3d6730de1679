"""The model under training: fp32 master weights, with what is trained marked by `requires_grad`."""

import re
from pathlib import Path
from typing import Any

import torch

from treegym.errors import UserError
from treegym.trainer_api import ModelSettings
from treegym_trainer.config import LoraSettings, TrainSettings
from treegym_trainer.models.loading import load_model, load_tokenizer, no_progress_bars
from treegym_trainer.sampling.local import custom_template


def build_model(name: str, settings: TrainSettings, seed: int) -> Any:
    """On the CPU, in eval mode: dropout would make the trainer disagree with the sampler."""
    model = load_model(name)
    if settings.lora:
        return _add_adapter(model, settings.lora, seed).eval()
    # Tied weights have several names, and any of them freezes the one tensor.
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in settings.optimizer.freeze:
        matched = [parameter for key, parameter in named if re.search(pattern, key)]
        if not matched:
            raise UserError(
                f"optimizer.freeze has {pattern!r}, which matches no parameter of {name}. "
                f"Their names look like {named[0][0]} and {named[1][0]}."
            )
        for parameter in matched:
            parameter.requires_grad_(False)
    if not trained_parameters(model):
        raise UserError("optimizer.freeze matches every parameter. Leave some to be trained.")
    return model


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def export_model(model: Any, settings: ModelSettings, lora: LoraSettings | None, folder: Path) -> None:
    """Write what transformers and vLLM load. Merging uses up the adapter, so this comes last."""
    if lora and lora.save == "merged":
        model = model.merge_and_unload()
    with no_progress_bars():
        model.save_pretrained(folder)
    tokenizer = load_tokenizer(settings.name)
    if template := custom_template(settings):
        tokenizer.chat_template, tokenizer.response_template = template, None
    tokenizer.save_pretrained(folder)


def _add_adapter(model: Any, settings: LoraSettings, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.targets
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return get_peft_model(model, config)
        except ValueError as error:
            raise UserError(f"lora.targets does not fit this model: {error}") from None
