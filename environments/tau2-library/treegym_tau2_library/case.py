"""One patron's visit, as it is being drawn up. No two matters share a title or an event, so none bears on
another and they can be dealt with in any order."""

import random
from dataclasses import dataclass, field
from datetime import date
from typing import Any, get_args

from treegym_tau2_library.catalogue import EVENT_NAMES, PATRON_COUNT, catalogue
from treegym_tau2_library.desk_tools import request_id
from treegym_tau2_library.records import Book, Branch, Event, Patron, RequestKind, day
from treegym_tau2_library.topics import Topic

DAILY_CENTS = {"book": 25, "audiobook": 40, "DVD": 75}
FREE_DAYS = 2


@dataclass
class Matter:
    """A fault or a request to refuse: what the patron says, and what the right handling of it is."""

    subject: str
    """The title, event or setting by which both sides refer to it."""
    complaint: str
    outcome: str
    """How the oracle reports it."""
    must_say: str | None = None
    actions: list[dict[str, Any]] = field(default_factory=list)
    assertions: list[dict[str, Any]] = field(default_factory=list)
    """The last is about the fields that change when the request is granted."""
    topic: Topic = field(init=False)

    def agent(self, tool: str, **arguments: Any) -> "Matter":
        self.actions.append({"name": tool, "arguments": arguments})
        return self

    def patron(self, kind: RequestKind, record_id: str, what: str) -> "Matter":
        arguments = {"request_id": request_id(record_id)}
        wording = f"Please {kind} {what} in your library app."
        self.actions.append({"requestor": "user", "name": kind, "arguments": arguments, "info": wording})
        return self.expect("requests", request_id(record_id), status="done")

    def expect(self, table: str, record_id: str, **values: Any) -> "Matter":
        self.assertions.append(desk_call("assert_record", table=table, record_id=record_id, values=values))
        return self


def desk_call(function: str, **arguments: Any) -> dict[str, Any]:
    return {"env_type": "assistant", "func_name": function, "arguments": arguments}


def spoken(iso_date: str) -> str:
    when = date.fromisoformat(iso_date)
    return f"{when:%B} {when.day}"


def late_fine(book: Book, days_late: int) -> float:
    return (days_late - FREE_DAYS) * DAILY_CENTS[book.format] / 100


class Case:
    """Hands out unused titles, events and ids, and collects the set-up actions."""

    def __init__(self, seed: int) -> None:
        self.draw = random.Random(f"case {seed}")
        patrons = list(catalogue().patrons.values())
        self.patron: Patron = patrons[seed % PATRON_COUNT]
        self.friend: Patron = patrons[(seed + self.draw.randrange(1, PATRON_COUNT)) % PATRON_COUNT]
        self.setup = [desk_call("set_caller", patron_id=self.patron.id)]
        self._books = self.draw.sample(list(catalogue().books.values()), 30)
        self._events = self.draw.sample(EVENT_NAMES, len(EVENT_NAMES))
        self._numbers = self.draw.sample(range(1000, 10_000), 40)

    def book(self) -> Book:
        return self._books.pop()

    def sessions(self) -> list[Event]:
        name = self._events.pop()
        return [event for event in catalogue().events.values() if event.name == name]

    def edit(self, table: str, record_id: str, **values: Any) -> None:
        self.setup.append(desk_call("edit_record", table=table, record_id=record_id, values=values))

    def add(self, table: str, prefix: str, title: str, values: dict[str, Any]) -> str:
        record = {
            "id": f"{prefix}{self._numbers.pop()}",
            "patron_id": self.patron.id,
            "title": title,
        } | values
        self.setup.append(desk_call("add_record", table=table, values=record))
        return record["id"]

    def checkout(self, book: Book, **values: Any) -> str:
        usual = {
            "book_id": book.id,
            "due": day(-self.draw.randint(1, 12)),
            "renewals": self.draw.randint(0, 1),
        }
        return self.add("checkouts", "C", book.title, usual | values)

    def hold(self, book: Book, **values: Any) -> str:
        return self.add("holds", "H", book.title, {"branch": self.draw.choice(get_args(Branch))} | values)

    def days_late(self, book: Book) -> int:
        # Never a whole number of dollars, which could fairly be written without the cents.
        return self.draw.choice([days for days in range(5, 24) if late_fine(book, days) % 1])

    def fine(self, book: Book, days_late: int, **values: Any) -> str:
        usual = {
            "reason": "late",
            "format": book.format,
            "days_late": days_late,
            "amount": late_fine(book, days_late),
            "issued": day(-self.draw.randint(3, 40)),
        }
        return self.add("fines", "F", book.title, usual | values)

    def registration(self, event: Event) -> str:
        return self.add("registrations", "G", event.name, {"event_id": event.id, "date": event.date})
