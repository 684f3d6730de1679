"""The fictional patrons, books and events that every task starts from. Accounts start empty."""

import itertools
import random
from functools import cache
from typing import get_args

from treegym_tau2_library.records import (
    ACCOUNT_TABLES,
    Book,
    Branch,
    Channel,
    Event,
    LibraryDB,
    Patron,
    Tier,
    Visit,
    day,
)

PATRON_COUNT = 240
SECTIONS = {"fiction": "FIC", "mystery": "MYS", "science": "SCI", "history": "HIS", "travel": "TRV"}
EVENT_NAMES = (
    "Poetry Circle", "Chess Club", "Genealogy Workshop", "Coding Lab", "Knitting Hour",
    "Spanish Conversation", "Film Night", "Garden Talk", "Memoir Writing", "Repair Cafe",
)  # fmt: skip

_GIVEN_NAMES = "Ada Bruno Chloe Dmitri Elif Farid Greta Hugo Imani Jonas Keiko Luis Mira Nils Odile Pavel"
_SURNAMES = (
    "Abara Brandt Castillo Dunmore Eklund Ferreira Galvin Haddad Ivers Jovanovic Kimura Lindqvist Moreau "
    "Novak Okafor Pereira Quill Rahman Sandoval Tanaka"
)
_ADJECTIVES = "Amber Hollow Silent Crimson Winter Marble Distant Copper Velvet Northern Painted Burning Glass"
_NOUNS = "Orchard Lantern Compass Meadow Tide Citadel Sparrow Atlas Garland Voyage Furnace Island Mirror"


def shelf_for(section: str, author: str) -> str:
    return f"{SECTIONS[section]}-{author.split()[-1][:3].upper()}"


@cache
def catalogue() -> LibraryDB:
    """Shared by all episodes: read it, and change only a fork."""
    draw = random.Random("catalogue")
    names = [" ".join(pair) for pair in itertools.product(_GIVEN_NAMES.split(), _SURNAMES.split())]
    draw.shuffle(names)
    return LibraryDB(
        patrons={patron.id: patron for patron in _patrons(draw, names[:PATRON_COUNT])},
        books={book.id: book for book in _books(draw, names[PATRON_COUNT:])},
        events={event.id: event for event in _events(draw)},
        visit=Visit(),
        **{table: {} for table in ACCOUNT_TABLES},
    )


def _patrons(draw: random.Random, names: list[str]) -> list[Patron]:
    patrons = []
    for name, number in zip(names, draw.sample(range(100_000, 1_000_000), len(names)), strict=True):
        tier = draw.choice(get_args(Tier))
        patrons.append(
            Patron(
                id=f"P{number}",
                name=name,
                date_of_birth=day(-draw.randint(19 * 365, 80 * 365)),
                tier=tier,
                tier_paid_for=tier,
                paid_until=day(draw.randint(20, 340)),
                notification_channel=draw.choice(get_args(Channel)),
            )
        )
    return patrons


def _books(draw: random.Random, authors: list[str]) -> list[Book]:
    books = []
    for number, words in enumerate(itertools.product(_ADJECTIVES.split(), _NOUNS.split()), 100):
        section, author = draw.choice(list(SECTIONS)), draw.choice(authors)
        books.append(
            Book(
                id=f"B{number}",
                title="The " + " ".join(words),
                author=author,
                section=section,
                format=draw.choice(["book", "book", "audiobook", "DVD"]),
                shelf=shelf_for(section, author),
                replacement_cost=round(draw.randint(12, 39) + draw.choice([0.25, 0.45, 0.75, 0.95]), 2),
            )
        )
    return books


def _events(draw: random.Random) -> list[Event]:
    # Six weekly sessions each. One is cancelled and one is full, and the last two always have seats.
    events = []
    for series, name in enumerate(EVENT_NAMES, 10):
        cancelled, full = draw.sample(range(4), 2)
        first, branch = draw.randint(2, 8), draw.choice(get_args(Branch))
        events += [
            Event(
                id=f"E{series}{week}",
                name=name,
                date=day(first + 7 * week),
                branch=branch,
                status="cancelled" if week == cancelled else "scheduled",
                seats_left=0 if week == full else draw.randint(2, 14),
            )
            for week in range(6)
        ]
    return events
