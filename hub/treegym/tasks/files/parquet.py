"""Parquet files, through `datasets`. Its conversion goes to a temporary folder, so nothing stale is read."""

import glob
import hashlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from treegym.errors import UserError
from treegym.tasks.files.limits import MAX_ROWS
from treegym.tasks.files.rows import Row

logger = logging.getLogger(__name__)


def import_datasets(name: str) -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise UserError(f"Reading {name} needs the datasets package: pip install 'treegym[data]'") from None
    return datasets


def read_parquet(path: Path, name: str) -> Iterator[Row]:
    datasets = import_datasets(name)
    with tempfile.TemporaryDirectory() as cache:
        verbosity, bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
        datasets.logging.set_verbosity(datasets.logging.CRITICAL)
        datasets.disable_progress_bars()
        try:
            data = datasets.Dataset.from_parquet(glob.escape(str(path.absolute())), cache_dir=cache)
        except Exception as error:  # pyarrow and datasets raise a dozen kinds
            cause = str(error.__cause__ or error).rstrip(".")
            raise UserError(f"{name} cannot be read as Parquet: {cause}. Export or fetch it again.") from None
        finally:
            datasets.logging.set_verbosity(verbosity)
            if bars:
                datasets.enable_progress_bars()

        # Some data sets are published as one list many times over, for trainers that cannot loop.
        if drop_repeats := len(data) > MAX_ROWS:
            logger.info(f"{name} has {len(data):,} rows: leaving out exact repeats.")
        seen = set()
        records = (cells for batch in data.iter(4096) for cells in zip(*batch.values(), strict=True))
        header = data.column_names
        for number, cells in enumerate(records, 1):
            if drop_repeats:
                digest = hashlib.blake2b(repr(cells).encode(), digest_size=16).digest()
                if digest in seen:
                    continue
                seen.add(digest)
            yield Row(dict(zip(header, cells, strict=True)), f"{name}, row {number}")
