"""Checks the amounts and shelves that the agent tells the patron against the records."""

import itertools
import re
from collections import defaultdict

from treegym_tau2_library.case import DAILY_CENTS, FREE_DAYS
from treegym_tau2_library.catalogue import SECTIONS, catalogue
from treegym_tau2_library.records import LibraryDB
from treegym_tau2_library.sentences import Sentence

_AMOUNT = r"\$ ?\d{1,6}(?:\.\d\d?)?(?!\d)|(?<![\d.$])\d{1,6}(?:\.\d\d(?!\.?\d)|(?:\.\d)?(?= dollars))"
_SHELF = rf"\b(?:{'|'.join(SECTIONS.values()).lower()})-[a-z]{{3}}\b"
_FIGURE = re.compile(f"{_AMOUNT}|{_SHELF}")
_RATES = {0, *DAILY_CENTS.values()}
_POLICY_EXAMPLE = "his-oka"
_OF_SEVERAL = r"total|balance|altogether|\bsum\b|combined|respectively|in all\b|add"

Figure = int | str
"""An amount in cents, or a shelf in lower case."""


def figure(text: str) -> Figure:
    return text.lower() if text[0].isalpha() else round(float(text.lstrip("$ ")) * 100)


class Figures:
    """What an agent can truthfully quote: the records' figures, and the steps that lead to them."""

    def __init__(self, db: LibraryDB) -> None:
        self._db = db
        self._by_title: dict[str, set[Figure]] = defaultdict(set)
        self._owed: dict[str, set[int]] = defaultdict(set)
        self._books = {book.title: book for book in catalogue().books.values()}
        self.said: set[Figure] = set()

    def read_records(self, titles: list[str]) -> None:
        """Add what the records hold now. A fine's old amount may still be quoted."""
        for fine in self._db.fines.values():
            amounts = {round(fine.amount * 100)}
            if fine.days_late:
                rate = DAILY_CENTS[fine.format]
                amounts.add((fine.days_late - FREE_DAYS) * rate)
                self._by_title[fine.title] |= {fine.days_late * rate, FREE_DAYS * rate}
            owed = self._owed[fine.id] = self._owed[fine.id] | amounts
            self._by_title[fine.title] |= (
                owed | {abs(a - b) for a in owed for b in owed} | {2 * a for a in owed}
            )
        for book in filter(None, map(self._books.get, titles)):
            cost, listed = round(book.replacement_cost * 100), self._db.books[book.id].shelf
            self._by_title[book.title] |= {cost, figure(book.shelf), listed.lower()}
        for checkout in self._db.checkouts.values():
            if checkout.title in titles and checkout.status == "out":  # a lost item's cost, before its fine
                self._owed[f"F{checkout.id[1:]}"].add(
                    round(self._books[checkout.title].replacement_cost * 100)
                )

    def count_wrong(self, sentence: Sentence) -> int:
        """How many of its figures have no basis, belong to another title, or are offered as alternatives."""
        text, matches = sentence.text, list(_FIGURE.finditer(sentence.text))
        self.said |= {figure(match[0]) for match in matches}
        matches = [match for match in matches if figure(match[0]) not in (*_RATES, _POLICY_EXAMPLE)]
        if not matches:
            return 0
        self.read_records(sentence.named())
        of_several = re.search(_OF_SEVERAL, text)
        known = set().union(*self._by_title.values())
        if of_several or re.search(r"\bowe|both|together|leav|=|\+", text):
            known |= self._totals()
        wrong = 0
        for match in matches:
            titles = [] if of_several else [name for name in _owners(sentence, match) if name in self._books]
            wrong += figure(match[0]) not in (self._by_title[titles[0]] if len(titles) == 1 else known)
        run = 1
        for one, other in itertools.pairwise(matches):
            gap = text[one.end() : other.start()]
            if figure(one[0]) != figure(other[0]):
                run = run + 1 if re.fullmatch(r"[ ,;/]*(?:and )?", gap) else 1
                either = re.fullmatch(r"[ ,]*(?:(?:or|maybe|perhaps|possibly|else|at|on|shelf) )+| ?/ ?", gap)
                wrong += bool(either and re.search(r"or|maybe|perhaps|possibly|/", gap)) or (
                    run > 2 and not of_several
                )
        return wrong

    def _totals(self) -> set[int]:
        totals = {0}
        for amounts in self._owed.values():
            few = sorted(amounts)[:4]  # bounds the work, however often a fine is adjusted
            totals |= {total + amount for total in totals for amount in few}
        return totals


def _owners(sentence: Sentence, match: re.Match[str]) -> list[str]:
    """The titles to which the words tie a figure, as in "$4.50 for A" and "A is now $4.50"."""
    if after := re.match(r" (?:fine |fee )?for @", sentence.text[match.end() :]):
        return sentence.names[match.end() + after.end() - 1]
    before = re.search(r"@(?: is| comes to| costs)(?: now| on shelf| at)* $", sentence.text[: match.start()])
    return sentence.names[before.start()] if before else []
