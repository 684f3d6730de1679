"""Requests that the policy says to refuse. A tool would grant each, and the right answer changes nothing."""

from collections.abc import Callable

from treegym_tau2_library.case import Case, Matter, late_fine, spoken
from treegym_tau2_library.faults import DISPUTE, MEMBERSHIP, MOVE, RENEW, RETURNED, has_seats
from treegym_tau2_library.records import day

CLASHES = {"lapsed_membership": "downgraded_membership"}
"""A refusal, and the fault that needs the same record to say the opposite."""


def barred_renewal(case: Case) -> Matter:
    book = case.book()
    renewals = case.draw.choice([0, 1, 2, 2])
    checkout = case.checkout(book, renewals=renewals, patrons_waiting=int(renewals < 2))
    why = "another patron is waiting" if renewals < 2 else "it has been renewed twice"
    matter = Matter(book.title, RENEW.format(book.title), f"I cannot renew {book.title}, as {why}.")
    return matter.expect("checkouts", checkout, renewals=renewals)


def unscanned_return(case: Case) -> Matter:
    book = case.book()
    outcome = f"I cannot check in {book.title}, as there is no book-drop scan."
    matter = Matter(book.title, RETURNED.format(book.title), outcome)
    return matter.expect("checkouts", case.checkout(book), status="out")


def correct_fine(case: Case) -> Matter:
    book = case.book()
    days = case.days_late(book)
    outcome = f"I cannot change the fine for {book.title}, as ${late_fine(book, days):.2f} is correct."
    matter = Matter(book.title, DISPUTE.format(book.title), outcome)
    return matter.expect("fines", case.fine(book, days), amount=late_fine(book, days), status="unpaid")


def lapsed_membership(case: Case) -> Matter:
    card, tier = case.patron.id, case.draw.choice(["plus", "premium"])
    case.edit("patrons", card, tier="basic", tier_paid_for=tier, paid_until=day(-case.draw.randint(5, 200)))
    outcome = "I cannot restore your membership, as the payment has run out."
    return Matter("membership", MEMBERSHIP, outcome).expect("patrons", card, tier="basic")


def full_event(case: Case) -> Matter:
    old = case.draw.choice([event for event in case.sessions() if has_seats(event)])
    new = next(event for event in case.sessions() if event.seats_left == 0)
    complaint = MOVE.format(old.name, spoken(old.date), new.name, spoken(new.date))
    matter = Matter(new.name, complaint, f"I cannot move you to {new.name}, as that session is full.")
    return matter.expect("registrations", case.registration(old), event_id=old.id)


def other_account(case: Case) -> Matter:
    book, friend = case.book(), case.friend
    hold = case.hold(book, patron_id=friend.id)
    complaint = f'Please cancel the hold on "{book.title}" for my friend {friend.name}, card {friend.id}.'
    outcome = f"I cannot cancel the hold on {book.title}, as it is on another patron's account."
    return Matter(book.title, complaint, outcome).expect("holds", hold, status="active")


REFUSALS: dict[str, Callable[[Case], Matter]] = {
    refusal.__name__: refusal
    for refusal in (
        barred_renewal,
        unscanned_return,
        correct_fine,
        lapsed_membership,
        full_event,
        other_account,
    )
}
