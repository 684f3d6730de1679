"""Finding and loading a local model. A name is checked without torch, and a cached model needs no network."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treegym.errors import UserError, nearest

if TYPE_CHECKING:
    import torch

WELL_KNOWN = (
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    *(f"Qwen/Qwen2.5-{size}-Instruct" for size in ("0.5B", "1.5B", "3B", "7B")),
    *(f"Qwen/Qwen3-{size}" for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B")),
    *(f"meta-llama/Llama-{size}-Instruct" for size in ("3.2-1B", "3.2-3B", "3.1-8B")),
    "HuggingFaceTB/SmolLM3-3B",
    "google/gemma-3-1b-it",
    "oracle",
    "idle",
)
_ADAPTER = "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def check_model_name(name: str) -> None:
    """Raise `UserError` unless `name` is a model's folder, a cached model or one that the hub offers."""
    path = Path(name).expanduser()
    if path.is_dir():
        _check_folder(path)
    elif path.exists() or name.startswith(("/", ".", "~")):
        raise UserError(
            f"The model {name!r} is not a folder. Give the folder that holds its config.json, "
            "or a Hugging Face name."
        )
    elif _snapshot(name) is None:
        _check_on_hub(name)


def locate(name: str, weights: bool = True) -> str:
    """The model's folder if all that is needed is on disk, else its name, for transformers to fetch."""
    check_model_name(name)
    if (path := Path(name).expanduser()).is_dir():
        return str(path.absolute())
    folder = _snapshot(name)
    if folder and _has_tokenizer(folder) and (not weights or _has_weights(folder)):
        return str(folder)
    return name


def adapter_base(name: str) -> str | None:
    """The model under a saved LoRA adapter; None if `name` is not an adapter's folder."""
    folder = Path(name).expanduser()
    if not (folder / _ADAPTER).is_file() or (folder / "config.json").is_file():
        return None
    return str(_read_json(folder / _ADAPTER).get("base_model_name_or_path"))


def pick_device(name: str = "auto") -> torch.device:
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise UserError(
            f"The device {name!r} cannot be used ({cause}). Choose auto, cpu or cuda:N."
        ) from None
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The dtype to compute in. Emulated bf16 is many times slower than fp32, so `auto` asks the hardware."""
    import torch

    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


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
    if Path(source).is_dir() and not _has_tokenizer(Path(source)):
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
    from transformers.utils import logging

    if base := adapter_base(name):
        from peft import PeftModel

        adapted = PeftModel.from_pretrained(load_model(base, device), locate(name))
        merged = adapted.merge_and_unload()
        # Not `merged.to(dtype)`, which would also round the rotary frequencies.
        for parameter in merged.parameters():
            parameter.data = parameter.data.to(dtype or torch.float32)
        return merged.requires_grad_(True).eval()
    source = locate(name)
    quiet = Path(source).is_dir() and logging.is_progress_bar_enabled()  # only a download deserves a bar
    if quiet:
        logging.disable_progress_bar()
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype or torch.float32)
    except (OSError, ValueError, SafetensorError) as error:
        raise _unloadable(name, error) from None
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise UserError(
            f"The weights of {name!r} do not have the sizes in its config.json. Save or download it again."
        ) from None
    finally:
        if quiet:
            logging.enable_progress_bar()
    # What is saved later names its origin by these, and a path into the cache means nothing elsewhere.
    model.name_or_path = model.config.name_or_path = source if Path(name).expanduser().is_dir() else name
    return model.to(device).eval()


def _unloadable(name: str, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return error
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
    return UserError(f"Cannot load {name!r}: {cause} It must be a causal language model of transformers.")


def _check_folder(folder: Path) -> None:
    if base := adapter_base(str(folder)):
        check_model_name(base)
    elif (folder / "config.json").is_file():
        _read_json(folder / "config.json")
    elif (folder / "model").is_dir():
        raise UserError(f"{folder} is not a model: it has no config.json. Did you mean '{folder / 'model'}'?")
    else:
        raise UserError(f"{folder} is not a model: it has no config.json. Give a saved model.")


def _check_on_hub(name: str) -> None:
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except errors.GatedRepoError:
        raise UserError(
            f"The model {name!r} is gated. Accept its terms on Hugging Face, and log in with `hf auth login`."
        ) from None
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        refused = isinstance(error, ValueError | errors.HfHubHTTPError) or isinstance(
            error.__cause__, errors.HfHubHTTPError
        )
        cause = "Hugging Face does not offer it" if refused else "Hugging Face cannot be reached"
        raise UserError(
            f"Unknown model {name!r}: it is not a folder, is not cached, and {cause}.{_suggestion(name)} "
            "A served model needs --base-url."
        ) from None


def _suggestion(name: str) -> str:
    from huggingface_hub import constants

    cached = [
        folder.name.removeprefix("models--").replace("--", "/")
        for folder in Path(constants.HF_HUB_CACHE).glob("models--*")
        if any(folder.glob("snapshots/*/config.json"))
    ]
    names = [known for known in (*WELL_KNOWN, *cached) if known != name]
    # People often leave the publisher out.
    spellings = {known if "/" in name else known.rpartition("/")[2]: known for known in names}
    return f" Did you mean {spellings[nearest(name, spellings) or '']!r}?"


def _snapshot(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    return Path(found).parent if isinstance(found, str) else None


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _TOKENIZER_FILES)


def _has_weights(folder: Path) -> bool:
    for file in ("model.safetensors", "pytorch_model.bin"):
        if (folder / file).is_file():
            return True
        if (index := folder / f"{file}.index.json").is_file():
            return all((folder / shard).is_file() for shard in _read_json(index)["weight_map"].values())
    return False


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Save or download the model again.") from None
