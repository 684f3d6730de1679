"""Parquet files and Hugging Face data sets, through `datasets`, which is imported only here."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from treegym.errors import UserError
from treegym.taskfiles.limits import MAX_ROWS
from treegym.taskfiles.rows import Row
from treegym.terminal import note


def read_parquet(path: Path, name: str) -> Iterator[Row]:
    datasets = _import_datasets(name)
    try:
        data = datasets.Dataset.from_parquet(str(path))
    except Exception as error:
        raise UserError(f"{name} cannot be read as Parquet: {error}") from None
    yield from _rows(data, name, len(data), {})


def read_data_set(source: str) -> Iterator[Row]:
    datasets = _import_datasets(source)
    name, _, configuration = source.partition(":")
    try:
        splits = datasets.load_dataset(name, configuration or None)
    except Exception as error:
        raise UserError(f"{source} is not a file, and cannot be loaded as a hub data set: {error}") from None
    for split, data in splits.items():
        yield from _rows(data, f"{source}, {split}", len(data), {"split": split})


def _import_datasets(name: str) -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise UserError(f"Reading {name} needs the datasets package: pip install 'treegym[data]'") from None
    return datasets


def _rows(records: Iterable[dict[str, Any]], name: str, count: int, extra: dict[str, str]) -> Iterator[Row]:
    seen = set()
    if count > MAX_ROWS:
        note(f"{name} has {count:,} rows: leaving out exact repeats.")
    for number, record in enumerate(records, 1):
        if count > MAX_ROWS:
            digest = hashlib.blake2b(repr(record).encode(), digest_size=16).digest()
            if digest in seen:
                continue
            seen.add(digest)
        yield Row(extra | record, f"{name}, row {number}")
