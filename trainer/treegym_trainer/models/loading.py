"""Loading a local model, its config and its tokenizer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treegym.errors import UserError
from treegym_trainer.models.names import adapter_base, has_tokenizer, locate

if TYPE_CHECKING:
    import torch


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(locate(adapter_base(name) or name, weights=False))
    except (OSError, ValueError) as error:
        raise _unloadable(name, error) from None


def load_stop_ids(name: str) -> list[int]:
    """The tokens at which the model's makers end a generation."""
    from transformers import GenerationConfig

    try:
        ids = GenerationConfig.from_pretrained(locate(adapter_base(name) or name)).eos_token_id
    except OSError:
        ids = getattr(load_config(name).get_text_config(), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    source = locate(name, weights=False)
    if Path(source).is_dir() and not has_tokenizer(Path(source)):
        if base := adapter_base(name):
            return load_tokenizer(base)
        raise UserError(f"{name} holds no tokenizer. Save one there with tokenizer.save_pretrained().")
    try:
        return AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise _unloadable(name, error) from None


def load_model(name: str, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> Any:
    """A causal language model in eval mode, in fp32 unless told. A saved adapter is merged into its base."""
    import torch
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM

    if base := adapter_base(name):
        from peft import PeftModel

        adapted = PeftModel.from_pretrained(load_model(base, device), locate(name))
        merged = adapted.merge_and_unload()
        # Not `merged.to(dtype)`, which would also round the rotary frequencies.
        for parameter in merged.parameters():
            parameter.data = parameter.data.to(dtype or torch.float32)
        return merged.requires_grad_(True).eval()
    source = locate(name)
    try:
        with no_progress_bars() if Path(source).is_dir() else nullcontext():  # only a download deserves one
            model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype or torch.float32)
    except (OSError, ValueError, SafetensorError) as error:
        raise _unloadable(name, error) from None
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise UserError(
            f"The weights of {name!r} do not have the sizes in its config.json. Save or download it again."
        ) from None
    # What is saved later names its origin by these, and a path into the cache means nothing elsewhere.
    model.name_or_path = model.config.name_or_path = source if Path(name).expanduser().is_dir() else name
    return model.to(device).eval()


@contextmanager
def no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _unloadable(name: str, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return error
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
    return UserError(f"Cannot load {name!r}: {cause} It must be a causal language model of transformers.")
