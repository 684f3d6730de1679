"""Loading a local model, its config and its tokenizer."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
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

    dtype = dtype or torch.float32
    if base := adapter_base(name):
        from peft import PeftModel

        from treegym_trainer.models.weights import merge_adapter

        with warnings.catch_warnings():  # an adapter may hold its tensors under a second set of names
            warnings.filterwarnings("ignore", r"Found unexpected adapter keys: \['[\w.]*language_model")
            adapted = PeftModel.from_pretrained(load_model(base), locate(name), torch_device="cpu")
        model = merge_adapter(adapted)
        # Not `model.to(dtype)`, which would also round the rotary frequencies.
        replace_parameters(model.requires_grad_(True), lambda parameter: parameter.to(device, dtype))
    else:
        model = _from_pretrained(name, dtype)
    return model.to(device).eval()


def map_model(name: str) -> Any:
    """The model on the CPU, with its parameters in their files' dtype. All training reads its weights here.

    transformers maps such parameters from the files and does not copy them, so they cost nothing until they
    are read, and the processes of one machine share what is. The exceptions are weights that it must convert
    (a mixture's experts, files of mixed dtypes) and a saved adapter, which is merged into its base.
    """
    import torch

    if adapter_base(name):
        return load_model(name)
    if not Path(locate(name)).is_dir():
        _from_pretrained(name, "auto")  # to download it
    model = _from_pretrained(name, _stored_dtype(Path(locate(name))))
    model.config.dtype = torch.float32
    _widen_buffers(model)
    return model.eval()


def replace_parameters(model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Put `convert` of each parameter in its place, on any device. Tied parameters stay tied."""
    import torch

    new: dict[int, torch.nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if id(old) not in new:
            with torch.no_grad():
                new[id(old)] = torch.nn.Parameter(convert(old).detach(), old.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, new[id(old)])


def _stored_dtype(folder: Path) -> torch.dtype:
    """A dtype that holds every weight exactly. The config's word for it may be wrong."""
    import torch
    from safetensors import SafetensorError, safe_open

    found: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                found.update(file.get_slice(key).get_dtype() for key in list(file.keys()))
        except (OSError, SafetensorError):
            return torch.float32  # loading will say what is wrong
    floats = {kind for kind in found if "F" in kind}
    return torch.bfloat16 if floats == {"BF16"} else torch.float16 if floats == {"F16"} else torch.float32


def _widen_buffers(model: Any) -> None:
    """Give buffers the values that they have in an fp32 model. Gemma's embedding scale differs, for one."""
    from accelerate import init_empty_weights
    from transformers import AutoModelForCausalLM

    buffers = model.named_buffers(remove_duplicate=False)
    if narrow := {name: b for name, b in buffers if b.is_floating_point() and b.dtype.itemsize < 4}:
        with init_empty_weights(include_buffers=False):
            wide = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
        stored = model.state_dict().keys()
        for name, buffer in narrow.items():
            owner, _, attribute = name.rpartition(".")
            setattr(
                model.get_submodule(owner),
                attribute,
                buffer.float() if name in stored else wide.get_buffer(name),
            )


def _from_pretrained(name: str, dtype: torch.dtype | str) -> Any:
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM

    source = locate(name)
    try:
        with no_progress_bars() if Path(source).is_dir() else nullcontext():  # only a download deserves one
            model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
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
    return model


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
