"""A question as terms joined by not, and, or. It is read only if the table knows its every word."""

import itertools
import re
from dataclasses import dataclass

from treegym_twenty_questions import gist, table

_ASIDES = "such as|for example|for instance|rather than|as opposed to"
_EXAMPLES = re.compile(
    rf"\s*\(\s*(?:e\.?g|i\.?e|like|including|{_ASIDES})\b[^)]*\)?"
    rf"|(?:,\s*(?:like|including)|,? (?:e\.g\.|{_ASIDES}))\W[^?]*"
    r"|(?<!\bit)(?<!thing)(?<!look)(?<!shaped)(?<!sound)(?<!taste)(?<!\bmore) like (?:an?|the) [^?]*",
    re.I,
)
_LONGEST_PHRASE = 6
_MOST_TOKENS = 80


@dataclass(frozen=True)
class Term:
    """An attribute of the table, or the name of one of its nouns."""

    attribute: str = ""
    name: str = ""
    negated: bool = False
    joined_by: str = ""
    """`and`, `or`, `that` before a clause, or nothing, as between the words of "a wild animal"."""


def without_examples(question: str) -> str:
    """ "Is it a pet, like a dog?" is "Is it a pet?"."""
    return _EXAMPLES.sub("", question)


def terms_in(text: str) -> list[Term] | None:
    """`text` is as `gist.plain` returns it."""
    tokens = gist.gist(text)
    if not 0 < len(tokens) <= _MOST_TOKENS:
        return None
    terms = _Reader(tokens).read(0, ())
    if not terms:
        return None
    # It is not clear how far the "not" of "not red or green" reaches, nor whether "and" binds before "or".
    unclear = any(one.negated and two.joined_by == "or" for one, two in itertools.pairwise(terms))
    return None if unclear or {"and", "or"} <= {term.joined_by for term in terms} else terms


class _Reader:
    """Takes the longest phrase that lets the rest be read too."""

    def __init__(self, tokens: tuple[str, ...]) -> None:
        self._tokens = tokens
        self._dead_ends: set[tuple[int, tuple[str, ...]]] = set()

    def read(self, at: int, previous: tuple[str, ...]) -> list[Term] | None:
        if at == len(self._tokens):
            return []
        if (place := (at, previous)) in self._dead_ends:
            return None
        links = []
        while at < len(self._tokens) and self._tokens[at] in ("and", "or", "that", "not"):
            links.append(self._tokens[at])
            at += 1
        clause = "that" if gist.BOUNDARIES.intersection(self._tokens[at : at + 1]) else ""
        joined_by = next((link for link in ("or", "and", "that") if link in links), clause)
        for end in range(min(len(self._tokens), at + _LONGEST_PHRASE), at, -1):
            for phrase in _readings(self._tokens[at:end], previous, links):
                attribute, name = table.meaning_of(phrase)
                if not (attribute or name):
                    continue
                # The "cutting" of "a cutting tool" is looked up as "to cut", and still is an adjective.
                if (rest := self.read(end, phrase if links else self._tokens[at:end])) is not None:
                    return [Term(attribute, name, links.count("not") % 2 == 1, joined_by), *rest]
        self._dead_ends.add(place)
        return None


def _readings(phrase: tuple[str, ...], previous: tuple[str, ...], links: list[str]) -> list[tuple[str, ...]]:
    """What a phrase may stand for in its place, the likeliest first."""
    as_verb = (gist.stem(phrase[0].removesuffix("ing")), *phrase[1:])
    own = [phrase, ("to", *as_verb)] if phrase[0].endswith("ing") else [phrase]
    if "not" in links:
        own.append(("to", *phrase))
    if gist.opens_phrase(phrase[0]) and not links:
        return own
    if not gist.BOUNDARIES.intersection(previous):
        return own
    if not links or "that" in links:
        return []  # "to cut wood" and "have wings that are red" speak of something else than the secret
    # "Does it have horns or a shell?" shares its "have".
    shared = [
        (*previous[:length], *rest) for length in range(len(previous), 0, -1) for rest in (phrase, as_verb)
    ]
    alone = gist.opens_phrase(phrase[0]) or previous[0] not in ("to", "for")
    return [*shared, ("to", *as_verb), *(own if alone else [])]
