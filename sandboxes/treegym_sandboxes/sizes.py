"""Sizes as people write them. Units are powers of 1,024, as in Docker: `1KB`, `1K` and `1KiB` are equal."""

import re
from fractions import Fraction

_UNITS = ("", "K", "M", "G", "T")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([KMGT])(?:I?B)?|B?)", re.ASCII | re.IGNORECASE)
_LARGEST = 1 << 60


def parse_size(size: str | int) -> int:
    """The bytes in `"512MB"`, `"1.5 GiB"` or `4096`. Anything else, and zero, is a `ValueError`."""
    count = size if type(size) is int else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        count = int(Fraction(match[1]) * 1024 ** _UNITS.index((match[2] or "").upper()))
    if not 0 < count <= _LARGEST:
        raise ValueError(
            f"{size!r:.60} is not a size. Write a positive number and a unit, like 512MB or 4GB."
        )
    return count


def format_size(count: int) -> str:
    """The shortest exact spelling of `count` bytes."""
    power = max(power for power in range(len(_UNITS)) if count % 1024**power == 0)
    return f"{count // 1024**power}{_UNITS[power]}B"
