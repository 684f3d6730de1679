"""Maps a file's columns to the environment's fields. If two columns could be one field, it is an error."""

import contextlib
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from treegym.errors import UserError, nearest, unknown
from treegym.tasks.files.rows import Row
from treegym.tasks.files.values import Cleaner, is_blank
from treegym_sdk.manifest import Field

logger = logging.getLogger(__name__)

_HOST_FIELDS = {"id": Field(), "split": Field(), "tags": Field()}
_TAG_PREFIX = "tags."
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))

# Where a value may be: a column, and the keys that lead to it inside that column.
_Path = tuple[str, list[str]]


def fold(name: str) -> str:
    """The form in which `Ground Truth`, `ground-truth` and `groundTruth` are one name."""
    return re.sub(r"[\s_-]+", "", name.translate(_INVISIBLE)).casefold()


class Columns:
    def __init__(self, fields: Mapping[str, Field], chosen: Mapping[str, str]) -> None:
        fields = {**_HOST_FIELDS, **fields}
        for name in chosen.keys() - fields.keys():
            if len(fields) > len(_HOST_FIELDS):
                raise unknown("task field", name, fields, "in --column FIELD=COLUMN")
        self._chosen = chosen
        self._required = [name for name, field in fields.items() if field.required]
        self._spellings = {name: [name, *field.aliases] for name, field in fields.items()}
        self._spellings |= {name: [column] if column else [] for name, column in chosen.items()}
        self._folded = {name: set(map(fold, names)) for name, names in self._spellings.items()}
        self._plans: dict[tuple[str, ...], tuple[dict[str, list[_Path]], list[str]]] = {}
        self._seen: set[str] = set()

    def recognised(self, names: Iterable[str]) -> int:
        """How many fields these column names supply."""
        folded = set(map(fold, names))
        return sum(not folded.isdisjoint(spellings) for spellings in self._folded.values())

    def apply(self, raw: Row) -> Row:
        """The row under the fields' names, cleaned. A blank field is left out."""
        header = tuple(raw.data)
        if header not in self._plans:
            self._plans[header] = self._plan(header, raw)
        candidates, others = self._plans[header]
        row, values = Row({}, raw.place), {}
        for name, paths in candidates.items():
            for column, keys in paths:
                value = _follow(raw.data[column], keys)
                if name not in row.columns or not is_blank(value):
                    row.columns[name] = ".".join([column, *keys])
                if not is_blank(value):
                    values[name] = value
                    break
        values |= {column: raw.data[column] for column in others}
        cleaner = Cleaner()
        for name, value in values.items():
            try:
                row.data[str(name)] = cleaner.clean(value)
            except ValueError as error:
                raise UserError(f"{row.where(name)}: {error}.") from None
        for name in self._required:
            if name not in row.data:
                raise self._missing(name, row, header)
        _normalize_host_fields(row)
        return row

    def check_chosen(self, source: str) -> None:
        """After the last row: refuse a --column that names no column of any row."""
        for name, column in self._chosen.items():
            if column and not self._paths(name, self._seen):
                raise unknown("column", column, self._seen, f"in {source}")

    def warn_of_misspellings(self, source: str) -> None:
        """After the last row: name a column that is not read, and is nearly a field that has no column."""
        supplied = {name for name in self._spellings if name in self._chosen or self._paths(name, self._seen)}
        known = set().union(*self._folded.values())
        unread = {fold(column): column for column in self._seen if fold(column) not in known}
        for name in sorted(self._spellings.keys() - supplied - _HOST_FIELDS.keys()):
            if guess := nearest(fold(name), unread, cutoff=0.82):
                logger.warning(
                    f"{source}: the column {unread[guess]!r:.60} is not read as {name!r}. "
                    f"If it should be, rename it, or name it with --column {name}=COLUMN."
                )

    def _paths(self, name: str, header: Iterable[str]) -> list[_Path]:
        paths: list[_Path] = []
        for spelling in self._spellings[name]:
            outer, *keys = spelling.split(".")
            paths += [(column, []) for column in header if fold(column) == fold(spelling)]
            paths += [(column, keys) for column in header if keys and fold(column) == fold(outer)]
        return paths

    def _plan(self, header: tuple[Any, ...], raw: Row) -> tuple[dict[str, list[_Path]], list[str]]:
        if not all(isinstance(column, str) for column in header):
            raise UserError(f"{raw.place}: a task's keys must be text.")
        self._seen.update(header)
        candidates, used = {}, set()
        taken = {fold(column) for column in self._chosen.values()}
        for name in self._spellings:
            paths = self._paths(name, header)
            if name not in self._chosen:
                paths = [(column, keys) for column, keys in paths if keys or fold(column) not in taken]
            if not paths:
                continue
            column, keys = paths[0]
            if keys:  # whether a nested value exists differs from row to row
                candidates[name] = paths
                continue
            twins = sorted({other for other, _ in paths if fold(other) == fold(column)})
            if len(twins) > 1:
                exact = [twin for twin in twins if twin in self._spellings[name]]
                if not exact:
                    raise UserError(
                        f"{raw.place}: both {twins[0]!r} and {twins[1]!r} could be {name!r}. "
                        f"Choose one with --column {name}=COLUMN."
                    )
                column = exact[0]
            candidates[name] = [(column, [])]
            used.add(column)
        return candidates, [
            column for column in header if column not in used and column not in self._spellings
        ]

    def _missing(self, name: str, row: Row, header: tuple[str, ...]) -> UserError:
        if name in row.columns:
            return UserError(f"{row.where(name)}: the value is empty. Fill it in, or remove the task.")
        if self._chosen.get(name):
            return unknown("column", self._chosen[name], header, f"in {row.place}")
        wanted = " or ".join(map(repr, self._spellings[name] or [name]))
        found = ", ".join(f"{column!r:.40}" for column in header[:20]) or "none"
        guess = nearest(name, header, cutoff=0.6) or "COLUMN"
        return UserError(
            f"{row.place}: there is no column {wanted}. The columns are: {found}. "
            f"Add it, or say which one to use with --column {name}={guess}."
        )


def _follow(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if not isinstance(value, Mapping):
            return None
        matches = (item for name, item in value.items() if fold(str(name)) == fold(key))
        value = value[key] if key in value else next(matches, None)
    return value


def _normalize_host_fields(row: Row) -> None:
    data = row.data
    for name in ("id", "split"):
        if isinstance(data.get(name), dict | list):
            raise UserError(f"{row.where(name)}: it must be text or a number. To ignore it: --column {name}=")
    if "id" in data:
        # A data frame with a gap in its ids writes 7 as 7.0.
        data["id"] = str(data["id"]).removesuffix(".0" if isinstance(data["id"], float) else "").strip()
    if "split" in data:
        data["split"] = (
            unicodedata.normalize("NFKC", str(data["split"])).translate(_INVISIBLE).strip(" \t\n.").lower()
        )
    tags = _read_tags(data.pop("tags", {}))
    for column in [column for column in data if column.lower().startswith(_TAG_PREFIX)]:
        if not is_blank(value := data.pop(column)):
            tags[column[len(_TAG_PREFIX) :]] = value
    if tags:
        data["tags"] = tags


def _read_tags(value: Any) -> dict[str, Any]:
    """Tags from an object, a list, or text such as `level=hard; algebra`. A bare label's value is `yes`."""
    if isinstance(value, str) and value[0] in "[{":
        with contextlib.suppress(ValueError, RecursionError):
            value = Cleaner().clean(json.loads(value))
    if isinstance(value, dict):
        return {name: item for name, item in value.items() if item is not None}
    labels = value if isinstance(value, list) else re.split("[,;]", str(value))
    parts = [str(label).partition("=") for label in labels if not is_blank(label)]
    return {name.strip(): item.strip() if equals else "yes" for name, equals, item in parts}
