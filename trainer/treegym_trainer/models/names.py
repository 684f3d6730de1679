"""From a model's name to its files. Nothing here needs torch, and a cached model needs no network."""

import json
from pathlib import Path
from typing import Any

from treegym.errors import UserError, nearest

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
    if folder and has_tokenizer(folder) and (not weights or _has_weights(folder)):
        return str(folder)
    return name


def adapter_base(name: str) -> str | None:
    """The model under a saved LoRA adapter; None if `name` is not an adapter's folder."""
    folder = Path(name).expanduser()
    if not (folder / _ADAPTER).is_file() or (folder / "config.json").is_file():
        return None
    return str(_read_json(folder / _ADAPTER).get("base_model_name_or_path"))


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


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _TOKENIZER_FILES)


def weight_files(folder: Path, name: str = "model.safetensors") -> list[Path]:
    """The files that transformers reads from a model's folder: `name`, or the shards that its index lists."""
    if (single := folder / name).is_file():
        return [single]
    index = folder / f"{name}.index.json"
    shards = set(_read_json(index)["weight_map"].values()) if index.is_file() else ()
    return [folder / shard for shard in sorted(shards)]


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder) or weight_files(folder, "pytorch_model.bin")
    return bool(files) and all(map(Path.is_file, files))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Save or download the model again.") from None
