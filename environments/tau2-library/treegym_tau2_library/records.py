"""The library's database. No id comes from a counter or a clock, so the order of the work leaves no trace."""

from datetime import date, timedelta
from typing import Literal

from pydantic import BaseModel, ConfigDict
from tau2.environment.db import DB

TODAY = date(2025, 3, 17)

Branch = Literal["Central", "Eastgate", "Harbour", "Northfield", "Riverside"]
Channel = Literal["email", "sms", "phone"]
Tier = Literal["basic", "plus", "premium"]
RequestKind = Literal["confirm", "pay", "acknowledge"]


def day(offset: int) -> str:
    return (TODAY + timedelta(days=offset)).isoformat()


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    id: str


class Patron(Record):
    name: str
    date_of_birth: str
    card_status: Literal["active", "blocked"] = "active"
    blocked_for_fine: str | None = None
    tier: Tier
    tier_paid_for: Tier
    paid_until: str
    notification_channel: Channel


class Book(Record):
    title: str
    author: str
    section: str
    format: Literal["book", "audiobook", "DVD"]
    shelf: str
    replacement_cost: float


class Event(Record):
    name: str
    date: str
    branch: Branch
    status: Literal["scheduled", "cancelled"]
    seats_left: int


class AccountRecord(Record):
    patron_id: str
    title: str


class Checkout(AccountRecord):
    book_id: str
    due: str
    renewals: int
    patrons_waiting: int = 0
    book_drop_scan: str | None = None
    status: Literal["out", "returned", "lost"] = "out"


class Hold(AccountRecord):
    branch: Branch
    status: Literal["active", "expired", "cancelled", "awaiting confirmation"] = "active"


class Fine(AccountRecord):
    reason: Literal["late", "lost", "damage"]
    format: str
    days_late: int | None = None
    amount: float
    issued: str
    status: Literal["unpaid", "paid", "waived"] = "unpaid"


class Registration(AccountRecord):
    event_id: str
    date: str


class Offer(BaseModel):
    lender: str
    available: bool
    delivery_days: int


class Loan(AccountRecord):
    lender: str
    status: Literal["requested", "declined", "in transit", "awaiting confirmation"]
    offers: list[Offer]


class Request(AccountRecord):
    """Something in the patron's app that only the patron can do."""

    kind: RequestKind
    record_id: str
    detail: str
    amount: float | None = None
    status: Literal["waiting", "done"] = "waiting"


class Visit(BaseModel):
    """What the grader needs to know of the conversation. No tool shows it."""

    caller_id: str = ""
    verified: bool = False
    broke_order: bool = False
    """A change came before the identity check, or a card was unblocked before its fine was paid."""
    other_accounts: int = 0
    """How often the agent looked up another patron's record."""
    transfers: int = 0
    """A rule covers every matter, so none is needed."""


class LibraryDB(DB):
    patrons: dict[str, Patron]
    books: dict[str, Book]
    events: dict[str, Event]
    checkouts: dict[str, Checkout]
    holds: dict[str, Hold]
    fines: dict[str, Fine]
    registrations: dict[str, Registration]
    loans: dict[str, Loan]
    requests: dict[str, Request]
    visit: Visit


ACCOUNT_TABLES: dict[str, type[AccountRecord]] = {
    "checkouts": Checkout,
    "holds": Hold,
    "fines": Fine,
    "registrations": Registration,
    "loans": Loan,
    "requests": Request,
}
