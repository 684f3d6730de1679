"""A task as it was read, with its place in the file for error messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from treegym.errors import UserError

# Each limit is far above real use, and is stated in docs/tasks.md.
MAX_FILE_BYTES = 1 << 30
MAX_ROWS = 1_000_000
MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64
MAX_BAD_ROWS = 1000

_ERRORS_SHOWN = 20


@dataclass(slots=True)
class Row:
    data: dict[str, Any]
    place: str
    """Such as `words.csv, line 7`."""
    columns: dict[str, str] = field(default_factory=dict)
    """Each field's column, as the file spells it."""
    error: str = ""
    """Why this is no task, with the place and the fix. Reading goes on, so that one run names them all."""

    def where(self, field: str | None = None) -> str:
        return self.place if field is None else f"{self.place}, column {self.columns.get(field, field)!r}"


def refuse_bad_rows(rows: Sequence[Row]) -> None:
    """Raise one UserError for all the rows that have an error: the first in full, the rest by place."""
    bad = [row for row in rows if row.error][:MAX_BAD_ROWS]
    if not bad:
        return
    causes = {row.error.replace(row.place, "") for row in bad}
    if len(bad) == 1 or (len(bad) == len(rows) and len(causes) == 1):  # such as a missing column
        raise UserError(bad[0].error)
    count = f"At least {len(bad):,}" if len(bad) == MAX_BAD_ROWS else len(bad)
    lines = [f"{count} tasks cannot be used:", *(row.error for row in bad[:_ERRORS_SHOWN])]
    others: dict[str, list[str]] = {}
    for row in bad[_ERRORS_SHOWN:]:
        source, _, place = row.place.rpartition(", ")
        others.setdefault(source and f"{source}, ", []).append(place)
    lines += [f"Also {source}{', '.join(places)}." for source, places in others.items()]
    raise UserError("\n  ".join(lines))
