"""A task as it was read, with its place in the file for error messages."""

from dataclasses import dataclass, field
from typing import Any

# Each limit is far above real use, and is stated in docs/tasks.md.
MAX_FILE_BYTES = 1 << 30
MAX_ROWS = 1_000_000
MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64


@dataclass(slots=True)
class Row:
    data: dict[str, Any]
    place: str
    """Such as `words.csv, line 7`."""
    columns: dict[str, str] = field(default_factory=dict)
    """Each field's column, as the file spells it."""

    def where(self, field: str | None = None) -> str:
        return self.place if field is None else f"{self.place}, column {self.columns.get(field, field)!r}"
