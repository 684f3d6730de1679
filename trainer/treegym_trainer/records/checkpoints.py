"""Checkpoints: `checkpoints/step-N/` exists only once it is whole, and holds only JSON and safetensors.

torch.distributed.checkpoint writes each rank's shards and reads them back at any world size. Its Hugging
Face storage keeps the shards' offsets in safetensors headers, where its default storage pickles them.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treegym.errors import UserError, check_format
from treegym.trainer_api import write_json
from treegym_trainer.errors import lacks_memory

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
_POSITION = "position.json"
_FILE_BYTES = 2**27


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the run's JSON Lines files. What lies beyond belongs to steps that a resumed run does again."""
    row: dict[str, Any] | None = None
    """The step's metrics, for as long as they wait for its evaluation."""


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Give a draft folder to fill, which takes the place of `path` once it is safely on disk."""
    draft = path.with_name(f".{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        for entry in (*draft.iterdir(), draft):
            _sync(entry)
        _remove(path)
        draft.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Checkpoints:
    def __init__(self, run: Path, keep: int) -> None:
        self._root = run / "checkpoints"
        self._keep = keep
        for leftover in self._root.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def latest(self) -> tuple[Path | None, Position]:
        if not (folders := self._folders()):
            return None, Position()
        return folders[-1], read_position(folders[-1])

    @contextmanager
    def add(self, position: Position) -> Iterator[Path]:
        """Give the folder for the tensors. Older checkpoints go only once this one is whole."""
        with whole_folder(self._path(position)) as draft:
            yield draft
            _write_position(draft, position)
        for folder in self._folders()[: -self._keep]:
            _remove(folder)

    def amend(self, position: Position) -> bool:
        """Bring this step's checkpoint up to date if there is one: its tensors have not changed."""
        if exists := self._path(position).is_dir():
            _write_position(self._path(position), position)
        return exists

    def _path(self, position: Position) -> Path:
        return self._root / f"step-{position.step:06d}"

    def _folders(self) -> list[Path]:
        folders = [path for path in self._root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def read_position(folder: Path) -> Position:
    try:
        record = dict(json.loads((folder / _POSITION).read_bytes()))
        check_format("checkpoint", record.pop("format_version", None), FORMAT_VERSION, folder)
        return Position(**record)
    except UserError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise _damaged(folder, error) from None


def save_tensors(tensors: "dict[str, Tensor]", folder: Path, sharded: bool = False) -> None:
    """When `sharded`, every rank calls this."""
    import torch.distributed.checkpoint as dcp

    # A file is put together in memory before it is written, so each is kept small.
    ends = accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    files = {name: 1 + end // _FILE_BYTES for name, end in zip(tensors, ends, strict=True)}
    with _plain_errors():
        writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        dcp.save(tensors, storage_writer=writer, no_dist=not sharded)


def load_tensors(tensors: "dict[str, Tensor]", folder: Path, sharded: bool = False) -> None:
    """Fill `tensors` in place. When `sharded`, every rank calls this."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from safetensors import SafetensorError

    try:
        reader = dcp.HuggingFaceStorageReader(str(folder))
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
        # torch would leave the part of a lost shard as it was, without a word.
        for name, tensor in tensors.items():
            chunks = stored[name].chunks if name in stored else []
            if sum(chunk.sizes.numel() for chunk in chunks) != tensor.numel():
                raise ValueError(f"{name} is missing, or does not fit the model")
        with _plain_errors():
            dcp.load(tensors, storage_reader=reader, no_dist=not sharded)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if isinstance(error, PermissionError | dist.DistError) or lacks_memory(error):
            raise  # nothing is wrong with the checkpoint
        raise _damaged(folder, error) from None


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps each rank's error in one that `except Exception` misses, and warns of a single process."""
    from torch.distributed.checkpoint import CheckpointException

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as wrapped:
            raise next(iter(wrapped.failures.values()))[0] from None


def _write_position(folder: Path, position: Position) -> None:
    write_json(folder / _POSITION, {"format_version": FORMAT_VERSION, **asdict(position)})


def _damaged(folder: Path, error: Exception) -> UserError:
    return UserError(
        f"The checkpoint {folder} cannot be read ({error}). Remove it to resume from the one before."
    )


def _remove(folder: Path) -> None:
    """Move it out of sight first, so that a kill cannot leave half a folder under a whole one's name."""
    hidden = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(hidden))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
