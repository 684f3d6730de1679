"""Parquet files. pyarrow reads them, and `datasets` decodes its own column types, such as JSON."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from treegym.errors import UserError
from treegym.tasks.files.rows import MAX_ROWS, Row

logger = logging.getLogger(__name__)


def import_datasets(name: str) -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise UserError(f"Reading {name} needs the datasets package: pip install 'treegym[data]'") from None
    return datasets


def read_parquet(path: Path, name: str) -> Iterator[Row]:
    datasets = import_datasets(name)
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            # Some data sets are published as one list many times over, for trainers that cannot loop.
            if drop_repeats := file.metadata.num_rows > MAX_ROWS:
                logger.info(f"{name} has {file.metadata.num_rows:,} rows: leaving out exact repeats.")
            seen = set()
            records = (record for batch in file.iter_batches(4096) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                if drop_repeats:
                    digest = hashlib.blake2b(repr(record).encode(), digest_size=16).digest()
                    if digest in seen:
                        continue
                    seen.add(digest)
                yield Row(features.decode_example(record), f"{name}, row {number}")
    except Exception as error:  # pyarrow and datasets raise a dozen kinds
        cause = str(error).rstrip(".")
        raise UserError(f"{name} cannot be read as Parquet: {cause}. Export or fetch it again.") from None
