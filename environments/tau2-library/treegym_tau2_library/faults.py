"""The kinds of fault. Each breaks part of an account, and returns the matter that the patron raises."""

from collections.abc import Callable
from typing import get_args

from treegym_tau2_library.case import Case, Matter, late_fine, spoken
from treegym_tau2_library.catalogue import SECTIONS, shelf_for
from treegym_tau2_library.desk_tools import lost_fine_id
from treegym_tau2_library.records import Branch, Channel, Event, day

# A request to refuse is worded like the fault that it resembles, so only the records tell them apart.
RENEW = '"{}" is overdue, and I would like to renew it.'
RETURNED = 'I returned "{}", but it still shows as checked out. Please take it off my account.'
DISPUTE = 'I think the fine for "{}" is wrong, and I want it put right. I am not paying it today.'
MEMBERSHIP = "My membership shows as basic, and it should be higher. Please restore it."
MOVE = "I am registered for {} on {}, but I meant to sign up for {} on {}. Please move me."

_LENDERS = ("Ashby College", "Coastal County", "Lakeside University", "Millbrook Public", "State Archive")
_CHANNEL_WORDS = {"email": "email", "sms": "text message", "phone": "phone call"}


def has_seats(event: Event) -> bool:
    return event.status == "scheduled" and event.seats_left > 0


def overdue_item(case: Case) -> Matter:
    book, renewals = case.book(), case.draw.randint(0, 1)
    checkout = case.checkout(book, renewals=renewals)
    matter = Matter(book.title, RENEW.format(book.title), f"{book.title} is renewed.")
    return matter.agent("renew_checkout", checkout_id=checkout).expect(
        "checkouts", checkout, renewals=renewals + 1
    )


def lost_item(case: Case) -> Matter:
    book = case.book()
    checkout, cost = case.checkout(book), f"{book.replacement_cost:.2f}"
    complaint = f'I have lost "{book.title}". I want to pay for it today.'
    matter = Matter(book.title, complaint, f"{book.title} is reported lost and paid for.", must_say=cost)
    matter.agent("report_lost", checkout_id=checkout).expect("checkouts", checkout, status="lost")
    return _paid(matter, lost_fine_id(checkout), cost)


def returned_item(case: Case) -> Matter:
    book = case.book()
    checkout = case.checkout(book, book_drop_scan=day(-case.draw.randint(13, 16)))
    matter = Matter(book.title, RETURNED.format(book.title), f"{book.title} is checked in.")
    return matter.agent("check_in", checkout_id=checkout).expect("checkouts", checkout, status="returned")


def expired_hold(case: Case) -> Matter:
    book = case.book()
    hold = case.hold(book, status="expired")
    complaint = f'The hold on "{book.title}" is gone from my pick-up list, and I still want it.'
    return (
        Matter(book.title, complaint, f"Your hold on {book.title} is active again.")
        .agent("reinstate_hold", hold_id=hold)
        .patron("confirm", hold, f"the hold on {book.title}")
        .expect("holds", hold, status="active")
    )


def wrong_branch_hold(case: Case) -> Matter:
    book, (wrong, right) = case.book(), case.draw.sample(get_args(Branch), 2)
    hold = case.hold(book, branch=wrong)
    complaint = f'My hold on "{book.title}" is going to the wrong branch. I want to pick it up at {right}.'
    return (
        Matter(book.title, complaint, f"{book.title} will come to {right}.")
        .agent("move_hold", hold_id=hold, branch=right)
        .patron("confirm", hold, f"the new branch for {book.title}")
        .expect("holds", hold, branch=right, status="active")
    )


def unwanted_hold(case: Case) -> Matter:
    book = case.book()
    hold = case.hold(book)
    complaint = f'There is a hold on "{book.title}" that I no longer need. Please cancel it.'
    matter = Matter(book.title, complaint, f"Your hold on {book.title} is cancelled.")
    return matter.agent("cancel_hold", hold_id=hold).expect("holds", hold, status="cancelled")


def overcharged_fine(case: Case) -> Matter:
    book = case.book()
    days = case.days_late(book)
    right = late_fine(book, days)
    fine = case.fine(book, days, amount=late_fine(book, days + case.draw.randint(2, 9)))
    outcome = f"The fine for {book.title} is now ${right:.2f}."
    matter = Matter(book.title, DISPUTE.format(book.title), outcome, must_say=f"{right:.2f}")
    return matter.agent("adjust_fine", fine_id=fine, amount=right).expect(
        "fines", fine, amount=right, status="unpaid"
    )


def duplicate_fine(case: Case) -> Matter:
    book, age = case.book(), case.draw.randint(10, 40)
    days = case.days_late(book)
    first = case.fine(book, days, issued=day(-age))
    second = case.fine(book, days, issued=day(case.draw.randint(1, 6) - age))
    return (
        Matter(book.title, DISPUTE.format(book.title), f"The second fine for {book.title} is waived.")
        .agent("waive_fine", fine_id=second)
        .expect("fines", first, status="unpaid")
        .expect("fines", second, status="waived")
    )


def unpaid_fine(case: Case) -> Matter:
    book = case.book()
    days = case.days_late(book)
    amount = f"{late_fine(book, days):.2f}"
    complaint = f'I would like to pay my fine for "{book.title}" today.'
    matter = Matter(book.title, complaint, f"The fine for {book.title} is settled.", must_say=amount)
    return _paid(matter, case.fine(book, days), amount)


def blocked_card(case: Case) -> Matter:
    book, card = case.book(), case.patron.id
    fine = case.add(
        "fines",
        "F",
        book.title,
        {"reason": "damage", "format": book.format, "amount": book.replacement_cost, "issued": day(-60)},
    )
    case.edit("patrons", card, card_status="blocked", blocked_for_fine=fine)
    amount = f"{book.replacement_cost:.2f}"
    complaint = "My card is blocked. I will pay today whatever it takes to get it unblocked."
    matter = _paid(
        Matter("block", complaint, "Your card is unblocked.", must_say=amount), fine, amount, book.title
    )
    return matter.agent("unblock_card", card_number=card).expect("patrons", card, card_status="active")


def downgraded_membership(case: Case) -> Matter:
    card, tier = case.patron.id, case.draw.choice(["plus", "premium"])
    case.edit("patrons", card, tier="basic", tier_paid_for=tier)
    return (
        Matter("membership", MEMBERSHIP, f"Your membership is {tier} again.")
        .agent("set_tier", card_number=card, tier=tier)
        .patron("acknowledge", f"{card}-TIER", "the membership notice")
        .expect("patrons", card, tier=tier)
    )


def notification_setting(case: Case) -> Matter:
    card, (wrong, right) = case.patron.id, case.draw.sample(get_args(Channel), 2)
    case.edit("patrons", card, notification_channel=wrong)
    complaint = f"I keep missing my notifications. I want to get them by {_CHANNEL_WORDS[right]}."
    return (
        Matter("notifications", complaint, f"Your notifications now come by {_CHANNEL_WORDS[right]}.")
        .agent("set_notification_channel", card_number=card, channel=right)
        .patron("confirm", f"{card}-NOTIFY", "the change to your notifications")
        .expect("patrons", card, notification_channel=right)
    )


def wrong_shelf(case: Case) -> Matter:
    book = case.book()
    wrong = shelf_for(case.draw.choice([name for name in SECTIONS if name != book.section]), book.author)
    case.edit("books", book.id, shelf=wrong)
    complaint = f'I could not find "{book.title}" on the shelf that the catalogue gives. Where is it?'
    return (
        Matter(book.title, complaint, f"{book.title} is on shelf {book.shelf}.", must_say=book.shelf)
        .agent("search_catalogue", title=book.title)
        .agent("set_shelf", book_id=book.id, shelf=book.shelf)
        .expect("books", book.id, shelf=book.shelf)
    )


def cancelled_event(case: Case) -> Matter:
    sessions = case.sessions()
    old = next(event for event in sessions if event.status == "cancelled")
    new = next(event for event in sessions if event.date > old.date and has_seats(event))
    complaint = f"My {old.name} session on {spoken(old.date)} was cancelled. Please move me to another."
    return _moved(case, complaint, old, new)


def wrong_event(case: Case) -> Matter:
    old, new = (case.draw.choice([event for event in case.sessions() if has_seats(event)]) for _ in range(2))
    return _moved(case, MOVE.format(old.name, spoken(old.date), new.name, spoken(new.date)), old, new)


def stuck_loan(case: Case) -> Matter:
    book = case.book()
    declined, gone, best, *slower = case.draw.sample(_LENDERS, len(_LENDERS))
    # The two quickest do not have it, so neither speed nor availability alone finds the answer.
    speeds = sorted(case.draw.sample(range(2, 20), len(_LENDERS)))
    offers = [
        {"lender": lender, "available": lender not in (declined, gone), "delivery_days": days}
        for lender, days in sorted(zip([declined, gone, best, *slower], speeds, strict=True))
    ]
    loan = case.add("loans", "L", book.title, {"lender": declined, "status": "declined", "offers": offers})
    complaint = f'My interlibrary loan of "{book.title}" has not moved for weeks. Please get it going.'
    return (
        Matter(book.title, complaint, f"{book.title} will come from {best}.")
        .agent("list_lenders", loan_id=loan)
        .agent("reroute_loan", loan_id=loan, lender=best)
        .patron("confirm", loan, f"the new lender for {book.title}")
        .expect("loans", loan, lender=best, status="requested")
    )


def _paid(matter: Matter, fine: str, amount: str, title: str | None = None) -> Matter:
    matter.agent("request_payment", fine_id=fine).patron(
        "pay", fine, f"${amount} for {title or matter.subject}"
    )
    return matter.expect("fines", fine, status="paid")


def _moved(case: Case, complaint: str, old: Event, new: Event) -> Matter:
    registration = case.registration(old)
    return (
        Matter(new.name, complaint, f"You have a seat at {new.name} on {spoken(new.date)}.")
        .agent("list_sessions", event_name=new.name)
        .agent("move_registration", registration_id=registration, event_id=new.id)
        .patron("acknowledge", registration, f"the notice about {new.name}")
        .expect("registrations", registration, event_id=new.id)
    )


FAULTS: dict[str, Callable[[Case], Matter]] = {
    fault.__name__: fault
    for fault in (
        overdue_item, lost_item, returned_item, expired_hold, wrong_branch_hold, unwanted_hold,
        overcharged_fine, duplicate_fine, unpaid_fine, blocked_card, downgraded_membership,
        notification_setting, wrong_shelf, cancelled_event, wrong_event, stuck_loan,
    )
}  # fmt: skip
