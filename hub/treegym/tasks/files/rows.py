"""A task as it was read. It remembers its place, so that any later complaint can point there."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Row:
    data: dict[str, Any]
    place: str
    """Such as `words.csv, line 7`."""
    columns: dict[str, str] = field(default_factory=dict)
    """Each field's column, as the file spells it."""

    def where(self, field: str | None = None) -> str:
        return self.place if field is None else f"{self.place}, column {self.columns.get(field, field)!r}"
