"""JSON and JSON Lines, read alike: a run of objects, in a list or not. Numbers keep their spelling."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from treegym.errors import UserError
from treegym.tasks.files.columns import Columns, fold
from treegym.tasks.files.rows import MAX_DEPTH, Row
from treegym.tasks.files.values import Numeral

_GAP = re.compile(r"(?:[\s,]+|(?:#|//).*)*+")
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*[}\]])')
_LIST_NAMES = {"tasks", "data", "rows", "records", "items", "examples"}
_SPLIT_NAMES = {"train", "test", "validation", "valid", "val", "dev", "eval"}
_INTEGER_DIGITS = 4000


def _float(text: str) -> float | Numeral:
    value = float(text)
    return value if repr(value) == text else Numeral(text)


def _integer(text: str) -> int | Numeral:
    return int(text) if len(text) <= _INTEGER_DIGITS else Numeral(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key!r:.60} is given twice. Remove one")
        result[key] = value
    return result


_DECODER = json.JSONDecoder(parse_float=_float, parse_int=_integer, object_pairs_hook=_object, strict=False)


def looks_like_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def read_json(text: str, name: str, columns: Columns) -> Iterator[Row]:
    if re.search(r",\s*[}\]]", text):
        text = _STRING_OR_TRAILING_COMMA.sub(lambda match: match[1] or " ", text)
    values = _values(text, name)
    first, second = next(values, None), next(values, None)
    if first and not second and (wrapped := _unwrap(first[1], name, columns)) is not None:
        yield from wrapped
        return
    for place, value in chain(filter(None, (first, second)), values):
        yield _row(value, place)


def _values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each top-level value, or each member of a top-level list, with its place. A bad one is a UserError."""
    position, line, counted, in_list = 0, 1, 0, False
    previous_line, item = 0, 0
    while (position := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        if text[position] == "[]"[in_list]:
            position, in_list = position + 1, not in_list
            continue
        line, counted = line + text.count("\n", counted, position), position
        item = item + 1 if line == previous_line else 1
        place, previous_line = f"{name}, line {line}" + (f", item {item}" if item > 1 else ""), line
        try:
            value, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            value = UserError(_describe(error, name, place, line))
            position = text.find("\n{", position)  # where the next task of a JSON Lines file begins
            if in_list or position < 0:
                yield place, value
                return
        yield place, value
    if in_list:
        raise UserError(f"{name} ends before its list is closed, so it may be cut short. Add the closing ].")


def _describe(error: Exception, name: str, place: str, line: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        start = f" The task starts on line {line}." if error.lineno != line else ""
        return (
            f"{name}, line {error.lineno}, column {error.colno}: this is not valid JSON "
            f"({error.msg}).{start} Fix it, or remove the task."
        )
    if isinstance(error, RecursionError):
        return f"{place}: it nests deeper than the limit of {MAX_DEPTH} levels. Flatten it."
    return f"{place}: {error}."


def _unwrap(value: Any, name: str, columns: Columns) -> list[Row] | None:
    """The tasks in `{"tasks": [...]}` or `{"train": [...], "test": [...]}`; None if `value` is a task."""
    if not isinstance(value, dict):
        return None
    lists = {
        key: items
        for key, items in value.items()
        if fold(key) in _LIST_NAMES | _SPLIT_NAMES and isinstance(items, list)
    }
    members = [item for items in lists.values() for item in items]
    if (
        not lists
        or columns.recognised(value.keys() - {"id"})
        or not all(isinstance(item, dict) for item in members)
    ):
        return None
    return [
        Row({**item, "split": key} if fold(key) in _SPLIT_NAMES else item, f"{name}, {key!r}, item {number}")
        for key, items in lists.items()
        for number, item in enumerate(items, 1)
    ]


def _row(value: Any, place: str) -> Row:
    if isinstance(value, UserError):
        return Row({}, place, error=str(value))
    if not isinstance(value, dict):
        return Row(
            {}, place, error=f'{place}: a task is an object, {{"name": value, ...}}, not {value!r:.60}.'
        )
    return Row(value, place)
