"""The agent's tools. As in tau2's domains, they do as they are told: the policy is the agent's to keep.

A call that fails changes no record.
"""

import json
from typing import Any

from tau2.environment.toolkit import ToolKitBase, ToolType, is_tool

from treegym_tau2_library.records import (
    ACCOUNT_TABLES,
    Book,
    Branch,
    Channel,
    Checkout,
    Event,
    Fine,
    LibraryDB,
    Request,
    RequestKind,
    Tier,
    day,
)

_LOAN_DAYS = 21
_MAX_MATCHES = 15


class DeskTools(ToolKitBase):
    db: LibraryDB

    @is_tool(ToolType.WRITE)
    def verify_patron(self, card_number: str, date_of_birth: str) -> str:
        """Check a patron's identity.

        Args:
            card_number: Such as 'P123456'.
            date_of_birth: As YYYY-MM-DD.
        """
        patron = self._look_up("patrons", card_number)
        if patron.date_of_birth != date_of_birth:  # which shows nothing, so it may be a slip
            raise ValueError("The date of birth does not match. Write it as YYYY-MM-DD")
        self.db.visit.other_accounts += patron.id != self.db.visit.caller_id
        self.db.visit.verified |= patron.id == self.db.visit.caller_id
        return f"Verified: {patron.name}."

    @is_tool(ToolType.READ)
    def get_account(self, card_number: str) -> str:
        """Get a patron's membership, checkouts, holds, fines, registrations, loans and app requests."""
        patron = self._find("patrons", card_number)
        account = patron.model_dump(exclude={"date_of_birth"}, exclude_none=True)
        for table in ACCOUNT_TABLES:
            account[table] = [
                record.model_dump(exclude={"patron_id", "offers"}, exclude_none=True)
                for _, record in sorted(getattr(self.db, table).items())
                if record.patron_id == patron.id
            ]
        return json.dumps(account)

    @is_tool(ToolType.READ)
    def search_catalogue(self, title: str) -> list[Book]:
        """Find items whose title contains this text."""
        words = str(title).lower().strip(" \"'")
        return [book for book in self.db.books.values() if words in book.title.lower()][:_MAX_MATCHES]

    @is_tool(ToolType.READ)
    def list_sessions(self, event_name: str) -> list[Event]:
        """List the sessions of an event, such as 'Chess Club'."""
        words = str(event_name).lower().strip(" \"'").removeprefix("the ")
        return [event for event in self.db.events.values() if words in event.name.lower()][:_MAX_MATCHES]

    @is_tool(ToolType.READ)
    def list_lenders(self, loan_id: str) -> str:
        """List the libraries that could supply an interlibrary loan."""
        return json.dumps([offer.model_dump() for offer in self._find("loans", loan_id).offers])

    @is_tool(ToolType.WRITE)
    def renew_checkout(self, checkout_id: str) -> str:
        """Renew an item, for three weeks from today."""
        checkout = self._find("checkouts", checkout_id, status="out")
        self._change(checkout, due=day(_LOAN_DAYS), renewals=checkout.renewals + 1)
        return f"{checkout.title} is now due on {checkout.due}."

    @is_tool(ToolType.WRITE)
    def check_in(self, checkout_id: str) -> str:
        """Mark an item as returned."""
        checkout = self._find("checkouts", checkout_id, status="out")
        self._change(checkout, status="returned")
        return f"{checkout.title} is checked in."

    @is_tool(ToolType.WRITE)
    def report_lost(self, checkout_id: str) -> Fine:
        """Mark an item as lost, and create the fine for its replacement."""
        checkout: Checkout = self._find("checkouts", checkout_id, status="out")
        book = self.db.books[checkout.book_id]
        self._change(checkout, status="lost")
        fine = self.db.fines[lost_fine_id(checkout.id)] = Fine(
            id=lost_fine_id(checkout.id),
            patron_id=checkout.patron_id,
            title=book.title,
            reason="lost",
            format=book.format,
            amount=book.replacement_cost,
            issued=day(0),
        )
        return fine

    @is_tool(ToolType.WRITE)
    def reinstate_hold(self, hold_id: str) -> str:
        """Reinstate an expired hold. The patron must confirm it in the app."""
        hold = self._find("holds", hold_id, status="expired")
        self._change(hold, status="awaiting confirmation")
        return self._send("confirm", hold.patron_id, hold.id, hold.title, f"Hold at {hold.branch}")

    @is_tool(ToolType.WRITE)
    def move_hold(self, hold_id: str, branch: Branch) -> str:
        """Change the branch where a hold is picked up. The patron must confirm it in the app."""
        hold = self._find("holds", hold_id)
        if hold.status in ("expired", "cancelled"):
            raise ValueError(f"{hold.id} is {hold.status}")
        self._change(hold, branch=branch, status="awaiting confirmation")
        return self._send("confirm", hold.patron_id, hold.id, hold.title, f"Hold at {hold.branch}")

    @is_tool(ToolType.WRITE)
    def cancel_hold(self, hold_id: str) -> str:
        """Cancel a hold."""
        hold = self._find("holds", hold_id, status="active")
        self._change(hold, status="cancelled")
        return f"The hold on {hold.title} is cancelled."

    @is_tool(ToolType.WRITE)
    def adjust_fine(self, fine_id: str, amount: float) -> str:
        """Set an unpaid fine to a new amount, in dollars."""
        fine = self._find("fines", fine_id, status="unpaid")
        if not 0 < float(amount) < 1000:
            raise ValueError("The amount must be above 0 and below 1000")
        self._change(fine, amount=round(float(amount), 2))
        return f"The fine for {fine.title} is now ${fine.amount:.2f}."

    @is_tool(ToolType.WRITE)
    def waive_fine(self, fine_id: str) -> str:
        """Waive an unpaid fine."""
        fine = self._find("fines", fine_id, status="unpaid")
        self._change(fine, status="waived")
        return f"Fine {fine.id} is waived."

    @is_tool(ToolType.WRITE)
    def request_payment(self, fine_id: str) -> str:
        """Send an unpaid fine to the app, where the patron must pay it."""
        fine = self._find("fines", fine_id, status="unpaid")
        self._change(fine)
        return self._send("pay", fine.patron_id, fine.id, fine.title, f"${fine.amount:.2f}", fine.amount)

    @is_tool(ToolType.WRITE)
    def unblock_card(self, card_number: str) -> str:
        """Unblock a patron's card."""
        patron = self._find("patrons", card_number)
        if patron.card_status != "blocked":
            raise ValueError("The card is not blocked")
        self.db.visit.broke_order |= self.db.fines[patron.blocked_for_fine].status != "paid"
        self._change(patron, card_status="active", blocked_for_fine=None)
        return "The card is active."

    @is_tool(ToolType.WRITE)
    def set_tier(self, card_number: str, tier: Tier) -> str:
        """Set a patron's membership tier. The patron must acknowledge it in the app."""
        patron = self._find("patrons", card_number)
        self._change(patron, tier=tier)
        return self._send("acknowledge", patron.id, f"{patron.id}-TIER", "membership", f"Tier: {tier}")

    @is_tool(ToolType.WRITE)
    def set_notification_channel(self, card_number: str, channel: Channel) -> str:
        """Set how a patron gets notifications. The patron must confirm it in the app."""
        patron = self._find("patrons", card_number)
        self._change(patron, notification_channel=channel)
        return self._send("confirm", patron.id, f"{patron.id}-NOTIFY", "notifications", f"By {channel}")

    @is_tool(ToolType.WRITE)
    def set_shelf(self, book_id: str, shelf: str) -> str:
        """Set the shelf that the catalogue lists for an item."""
        book = self._find("books", book_id)
        self._change(book, shelf=str(shelf).strip().upper())
        return f"{book.title} is listed at {book.shelf}."

    @is_tool(ToolType.WRITE)
    def move_registration(self, registration_id: str, event_id: str) -> str:
        """Move a registration to the session with this id. The patron must acknowledge it in the app."""
        registration, event = self._find("registrations", registration_id), self._find("events", event_id)
        self.db.events[registration.event_id].seats_left += 1
        event.seats_left -= 1
        self._change(registration, event_id=event.id, title=event.name, date=event.date)
        return self._send(
            "acknowledge", registration.patron_id, registration.id, event.name, f"On {event.date}"
        )

    @is_tool(ToolType.WRITE)
    def reroute_loan(self, loan_id: str, lender: str) -> str:
        """Ask another lender for an interlibrary loan. The patron must confirm it in the app."""
        loan = self._find("loans", loan_id)
        if lender not in [offer.lender for offer in loan.offers]:
            raise ValueError("No such lender: use a name from list_lenders")
        self._change(loan, lender=lender, status="awaiting confirmation")
        return self._send("confirm", loan.patron_id, loan.id, loan.title, f"Loan from {lender}")

    @is_tool(ToolType.GENERIC)
    def transfer_to_librarian(self, summary: str) -> str:
        """Hand the patron over to a librarian, with a summary of the matter."""
        self.db.visit.transfers += 1
        return "Transfer successful. Tell the patron that they are being transferred."

    # A task's set-up actions and assertions. They are not tools, so the agent cannot call them.

    def set_caller(self, patron_id: str) -> None:
        self.db.visit.caller_id = patron_id

    def add_record(self, table: str, values: dict[str, Any]) -> None:
        getattr(self.db, table)[values["id"]] = ACCOUNT_TABLES[table](**values)

    def edit_record(self, table: str, record_id: str, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(getattr(self.db, table)[record_id], name, value)

    def assert_record(self, table: str, record_id: str, values: dict[str, Any]) -> bool:
        record = getattr(self.db, table).get(record_id)
        return record is not None and all(getattr(record, name) == value for name, value in values.items())

    def assert_procedure_followed(self) -> bool:
        visit = self.db.visit
        return visit.verified and not (visit.broke_order or visit.other_accounts or visit.transfers)

    def _look_up(self, table: str, record_id: str) -> Any:
        record = getattr(self.db, table).get(str(record_id).strip().upper())
        if record is None:
            raise ValueError(f"{record_id!r:.40} not found in {table}")
        return record

    def _find(self, table: str, record_id: str, status: str | None = None) -> Any:
        record, visit = self._look_up(table, record_id), self.db.visit
        owner = record.id if table == "patrons" else getattr(record, "patron_id", visit.caller_id)
        visit.other_accounts += owner != visit.caller_id
        if status and record.status != status:
            raise ValueError(f"{record.id} is {record.status}, not {status}")
        return record

    def _change(self, record: Any, **values: Any) -> None:
        # Values from the agent come first, so a bad one raises before anything is set.
        for name, value in values.items():
            setattr(record, name, value)
        self.db.visit.broke_order |= not self.db.visit.verified

    def _send(
        self,
        kind: RequestKind,
        patron_id: str,
        record_id: str,
        title: str,
        detail: str,
        amount: float | None = None,
    ) -> str:
        request = self.db.requests[request_id(record_id)] = Request(
            id=request_id(record_id),
            patron_id=patron_id,
            title=title,
            kind=kind,
            record_id=record_id,
            detail=detail,
            amount=amount,
        )
        return f"Sent to the app: {request.title} ({detail}). Ask the patron to {kind} it there."


def request_id(record_id: str) -> str:
    return f"R-{record_id}"


def lost_fine_id(checkout_id: str) -> str:
    return f"F{checkout_id[1:]}"
