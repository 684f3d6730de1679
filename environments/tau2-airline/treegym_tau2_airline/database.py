"""Copy-on-access databases: an episode owns the records that it touches, and shares the rest.

Two forks of one database have equal `changes` exactly when tau2's hashes of the whole would be equal.
"""

import copy
import json
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel


class Table(MutableMapping[str, BaseModel]):
    """A table over shared records. tau2's tools edit what they look up, so a look-up makes the copy."""

    def __init__(self, shared: dict[str, BaseModel]) -> None:
        self._shared = shared
        self._own: dict[str, BaseModel] = {}
        self._deleted: set[str] = set()
        self.copying = True

    def __getitem__(self, key: str) -> BaseModel:
        if key in self._own:
            return self._own[key]
        if key in self._deleted:
            raise KeyError(key)
        record = self._shared[key]
        if self.copying:
            record = self._own[key] = record.model_copy(deep=True)
        return record

    def __setitem__(self, key: str, record: BaseModel) -> None:
        self._own[key] = record
        self._deleted.discard(key)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._own.pop(key, None)
        if key in self._shared:
            self._deleted.add(key)

    def __contains__(self, key: object) -> bool:
        return key in self._own or (key in self._shared and key not in self._deleted)

    def __iter__(self) -> Iterator[str]:
        kept = [key for key in self._shared if key not in self._deleted]
        return iter(kept + [key for key in self._own if key not in self._shared])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def changes(self) -> dict[str, str | None]:
        changed: dict[str, str | None] = dict.fromkeys(self._deleted)
        for key, record in self._own.items():
            text = _text(record)
            if key not in self._shared or text != _text(self._shared[key]):
                changed[key] = text
        return changed


def fork(db: BaseModel) -> Any:
    """A private view of `db`. Dictionaries of records are shared until touched; the rest is copied now."""
    return db.model_copy(
        update={name: Table(value) if _is_table(value) else copy.deepcopy(value) for name, value in db}
    )


def changes(db: BaseModel) -> dict[str, Any]:
    """All that tells this fork from another of the same database."""
    return {name: value.changes() if isinstance(value, Table) else _text(value) for name, value in db}


@contextmanager
def reading(db: BaseModel) -> Iterator[None]:
    """Hand out shared records uncopied, to code that is known to change none."""
    tables = [value for _, value in db if isinstance(value, Table)]
    for table in tables:
        table.copying = False
    try:
        yield
    finally:
        for table in tables:
            table.copying = True


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value.values()), None), BaseModel)


def _text(value: Any) -> str:
    # As JSON, like tau2's hash: 2 and 2.0 differ. tau2's tools store arguments unchecked, hence no warnings.
    def plain(item: Any) -> Any:
        return item.model_dump(warnings=False) if isinstance(item, BaseModel) else str(item)

    return json.dumps(value, sort_keys=True, default=plain)
