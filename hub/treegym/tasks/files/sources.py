"""Chooses the reader for a source, and checks what must hold across its rows."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from treegym.errors import UserError, nearest
from treegym.tasks.files.columns import Columns, fold
from treegym.tasks.files.data_sets import fetch_data_set
from treegym.tasks.files.json_files import looks_like_json, read_json
from treegym.tasks.files.parquet import read_parquet
from treegym.tasks.files.rows import MAX_BAD_ROWS, MAX_ROWS, Row, refuse_bad_rows
from treegym.tasks.files.tables import read_table
from treegym.tasks.files.text_files import read_text
from treegym_sdk.manifest import Field

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(:[^:]+)?")
_FILE_SUFFIX = re.compile(r"\.[a-z]{2,7}$", re.IGNORECASE)
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}


def read_rows(
    source: str | Sequence[Mapping[str, Any]],
    fields: Mapping[str, Field],
    columns: Mapping[str, str],
    encoding: str | None = None,
    keep_bad: bool = False,
) -> list[Row]:
    """The tasks of a file, a hub data set or a list, under the names in `fields`.

    `columns` maps a field to the column that holds it. `encoding` is that of text files, and is detected if
    it is None. One UserError names all the bad rows. With `keep_bad` they are returned among the good ones,
    for `parse_rows` to name beside those that the environment refuses.
    """
    mapping = Columns(fields, columns)
    name = source if isinstance(source, str) else "the task list"
    rows: list[Row] = []
    bad = 0
    try:
        for raw in _read_source(source, mapping, encoding) if isinstance(source, str) else _read_list(source):
            if len(rows) == MAX_ROWS:
                raise UserError(f"{name} has more than the limit of {MAX_ROWS:,} tasks. Use a part of it.")
            rows.append(_apply(mapping, raw))
            bad += bool(rows[-1].error)
            if bad == MAX_BAD_ROWS:
                break
    except UserError as error:  # the rest cannot be read
        if not bad:
            raise
        refuse_bad_rows([*rows, Row({}, name, error=str(error))])
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from None
    if not rows:
        raise UserError(f"{name} holds no tasks. Add one a row, below a header that names the columns.")
    good = [row for row in rows if not row.error]
    if good:
        mapping.check_chosen(name)
        mapping.warn_of_misspellings(name)
    _check_ids(good)
    _check_splits(good)
    if not (keep_bad and good):
        refuse_bad_rows(rows)
    return rows


def _apply(mapping: Columns, raw: Row) -> Row:
    try:
        return raw if raw.error else mapping.apply(raw)
    except UserError as error:
        return Row({}, raw.place, error=str(error))


def _read_list(tasks: Sequence[Mapping[str, Any]]) -> Iterator[Row]:
    for number, task in enumerate(tasks, 1):
        place = "the task" if len(tasks) == 1 else f"task {number} of the list"
        if isinstance(task, Mapping):
            yield Row(dict(task), place)
        else:
            yield Row({}, place, error=f"{place} must be a dictionary, not {task!r:.60}.")


def _read_source(source: str, columns: Columns, encoding: str | None) -> Iterator[Row]:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if path.is_dir():
        raise UserError(f"{source} is a folder. Give --tasks one JSONL, JSON, CSV, TSV or Parquet file.")
    if path.exists():
        return _read_file(path, source, columns, encoding)
    hub = _HUB_NAME.fullmatch(source)
    if hub and not _FILE_SUFFIX.search(hub[2]) and not Path(hub[1]).is_dir():
        return _read_data_set(source, columns, encoding)
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    if guess := nearest(path.name, neighbours, cutoff=0.7):
        raise UserError(f"There is no task file {source}. Did you mean {path.with_name(guess)}?")
    raise UserError(
        f"There is no task file {source}. Check the path. A hub data set is OWNER/NAME[:CONFIGURATION]."
    )


def _read_data_set(source: str, columns: Columns, encoding: str | None) -> Iterator[Row]:
    files = fetch_data_set(source)
    # The hub calls everything `train` unless told otherwise, so one split says less than a column does.
    several = len({file.split for file in files}) > 1
    for file in files:
        for row in _read_file(Path(file.path), f"{source}, {file.name}", columns, encoding):
            own = [column for column in row.data if fold(column) == "split"]
            if several or not own:
                row.data = {key: value for key, value in row.data.items() if key not in own}
                row.data["split"] = file.split
            yield row


def _read_file(path: Path, name: str, columns: Columns, encoding: str | None) -> Iterator[Row]:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        if encoding:
            logger.warning(f"The encoding has no effect on {name}: Parquet is always UTF-8.")
        return read_parquet(path, name)
    text = read_text(path, name, encoding)
    if suffix in _JSON_SUFFIXES or looks_like_json(text):
        return read_json(text, name, columns)
    return read_table(text, name, columns, prefer_tabs=suffix in (".tsv", ".tab"))


def _check_ids(rows: list[Row]) -> None:
    first: dict[str, Row] = {}
    for row in rows:
        if "id" in row.data and first.setdefault(row.data["id"], row) is not row:
            row.error = (
                f"{row.where('id')}: duplicate id {row.data['id']!r:.60}, also at "
                f"{first[row.data['id']].place}. Give each task its own id, "
                "or ignore the column with --column id="
            )


def _check_splits(rows: list[Row]) -> None:
    without = [row for row in rows if not row.data.get("split")]
    if len(without) < len(rows):
        for row in without:
            row.error = (
                f"{row.where('split')}: other tasks have a split and this one has none. "
                "Fill it in, or remove the row."
            )
