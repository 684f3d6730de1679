"""Converts a cell to plain JSON data of bounded size."""

import datetime
import decimal
import math
import re
from collections.abc import Mapping
from typing import Any

from treegym.tasks.files.rows import MAX_DEPTH, MAX_ROW_CHARACTERS

_SURROGATE = re.compile("[\ud800-\udfff]")
_FLOAT_DIGITS = 17
_LARGEST_INTEGER = 10**4000  # Python refuses to print integers a little longer than this


class Numeral(str):
    """A JSON number that Python would print differently, such as `1.10`."""


class Cleaner:
    """Cleans the cells of one row. Raises ValueError with the cause and the fix."""

    def __init__(self) -> None:
        self._characters_left = MAX_ROW_CHARACTERS

    def clean(self, value: Any, depth: int = 0) -> Any:
        self._characters_left -= len(value) + 1 if isinstance(value, str) else 1
        if self._characters_left < 0:
            raise ValueError(
                f"the task is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it"
            )
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels. Flatten it")
        if isinstance(value, Numeral):
            # A cell may be an answer, where the spelling counts. Inside a structure the type counts.
            return float(value) if depth and _fits_a_float(value) else str(value)
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                raise ValueError("it holds half of a Unicode surrogate pair. Remove that character")
            return str(value)
        if isinstance(value, Mapping):
            return {self.clean(str(key)): self.clean(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.clean(item, depth + 1) for item in value]
        if hasattr(value, "tolist"):  # numpy's arrays and scalars
            return self.clean(value.tolist(), depth + 1) if value.ndim else _scalar(value.tolist())
        return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, int) and abs(value) >= _LARGEST_INTEGER:
        return str(decimal.Decimal(value))
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, decimal.Decimal):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise ValueError(f"a task holds JSON data only, not {type(value).__name__}. Convert or remove it")


def _fits_a_float(numeral: str) -> bool:
    digits = re.sub(r"[eE].*|\D", "", numeral).strip("0")
    return len(digits) <= _FLOAT_DIGITS and math.isfinite(float(numeral))


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())
