"""Finds and fetches the files of a Hugging Face data set.

They are then read like any other task file, since `datasets` would turn a CSV file's `007` into 7.
"""

import hashlib
import json
import logging
from dataclasses import astuple, dataclass
from pathlib import Path

from treegym.errors import UserError
from treegym.system.home import home
from treegym.system.jsonl import write_json
from treegym.tasks.files.parquet import import_datasets

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_FORMATS = ("parquet", "json", "csv")
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class DataFile:
    split: str
    name: str
    """Its path inside the data set."""
    path: str


def fetch_data_set(source: str) -> list[DataFile]:
    """The files of `OWNER/NAME[:CONFIGURATION]`, or those fetched last time if the hub cannot be reached."""
    import_datasets(source)
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    name, _, configuration = source.partition(":")
    index = home() / "data-sets" / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.json"
    try:
        # One request with a short time-out: `datasets` alone would go on retrying a mistyped path.
        revision = HfApi().dataset_info(name, timeout=_TIMEOUT_SECONDS).sha
    except RepositoryNotFoundError:
        raise UserError(
            f"There is no task file or hub data set {source}. Check the name; "
            "for a private or gated data set, set HF_TOKEN."
        ) from None
    except Exception as error:  # offline mode, and whatever the hub's HTTP client raises
        if files := _fetched_before(index):
            logger.warning(f"The hub cannot be reached: using the copy of {source} that was fetched before.")
            return files
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(
            f"There is no task file {source}, and the hub could not be asked for a data set of that name "
            f"({reason}). Check the path or the connection."
        ) from None
    files = _download(name, configuration or None, revision)
    index.parent.mkdir(parents=True, exist_ok=True)
    write_json(index, {"format_version": _FORMAT_VERSION, "files": list(map(astuple, files))})
    return files


def _download(name: str, configuration: str | None, revision: str | None) -> list[DataFile]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, configuration, revision=revision)
        if builder.name not in _FORMATS:
            raise ValueError(f"it is stored as {builder.name}, and not as Parquet, JSON or CSV")
        manager = datasets.DownloadManager()
        return [
            DataFile(str(split), url.rpartition("@")[2].partition("/")[2], str(manager.download(url)))
            for split, urls in builder.config.data_files.items()
            for url in urls
        ]
    except Exception as error:  # datasets has no base class for its errors
        reason = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
        raise UserError(
            f"The hub data set {name} cannot be used: {reason}. "
            f"Name a configuration as {name}:CONFIGURATION, or download a file and give its path."
        ) from None


def _fetched_before(index: Path) -> list[DataFile]:
    stored = json.loads(index.read_text()) if index.exists() else {}
    files = (
        [DataFile(*row) for row in stored["files"]] if stored.get("format_version") == _FORMAT_VERSION else []
    )
    return files if all(Path(file.path).exists() for file in files) else []
