"""Cuts an agent's message into sentences, and finds the titles, events and settings that each one names."""

import re
from dataclasses import dataclass
from functools import cache

from treegym_tau2_library.catalogue import EVENT_NAMES, catalogue
from treegym_tau2_library.wording import plain

_MAX_CHARACTERS = 600
"""A longer sentence is read in pieces, which bounds the work of every pattern."""
_BULLET = r"\s*(?:[-•+]|\d+[.)])\s"
_FINITE_VERB = (
    r"\s*(?:\(|[:—–]|(?:is|are|was|were|has|have|ca|could|will|wo|must|remain|stay|still|does|need|had)"
    r"|,? ?(?:however|though|unfortunately|sadly))"
)


@dataclass(frozen=True)
class Sentence:
    text: str
    """In lower case, with one `@` for each name or run of names, such as "A, B and C"."""
    names: dict[int, list[str]]
    """What each `@` stands for, by its place in `text`."""
    lead: str = ""
    """For an item of a list, the line that introduces the list."""

    def named(self, start: int = 0, end: int = _MAX_CHARACTERS) -> list[str]:
        return [name for place, names in self.names.items() if start <= place < end for name in names]


def sentences(message: str, aliases: dict[str, str]) -> list[Sentence]:
    """`aliases` maps a name to a pattern of further words for it."""
    found, lead = [], ""
    for line in filter(str.strip, plain(message).replace("@", " ").splitlines()):
        is_item = re.match(_BULLET, line)
        body = line[is_item.end() :] if is_item else line
        parts = [
            _marked(part[start : start + _MAX_CHARACTERS], aliases, lead if is_item else "")
            for part in re.split(r"(?<=[.!?])\s+", body.strip())
            for start in range(0, len(part), _MAX_CHARACTERS)
        ]
        if parts and (not is_item or parts[-1].text.endswith(":")):
            lead = parts[-1].text if parts[-1].text.endswith(":") and not parts[-1].names else ""
        found += parts
    return found


def _marked(text: str, aliases: dict[str, str], lead: str) -> Sentence:
    titles, pattern = _titles()
    spans = [(*match.span(), titles[match[1]]) for match in pattern.finditer(text)]
    spans += [(*match.span(), name) for name, words in aliases.items() for match in re.finditer(words, text)]
    marked, position = "", 0
    names: dict[int, list[str]] = {}
    for start, end, name in sorted(spans):
        gap, position = text[position:start], end
        joined = names and re.fullmatch(r",? (?:(?:and|or|nor|&|as well as) )?", gap)
        # In "I renewed A and B cannot be renewed", B opens a clause of its own.
        opens_clause = re.match(_FINITE_VERB, text[end:]) and re.search(r"ed\b|\bin\b", marked[:-1])
        if joined and not opens_clause:
            names[len(marked) - 1].append(name)
        else:
            marked += f"{gap}@"
            names[len(marked) - 1] = [name]
    return Sentence(marked + text[position:], names, lead)


@cache
def _titles() -> tuple[dict[str, str], re.Pattern[str]]:
    every = [*(book.title for book in catalogue().books.values()), *EVENT_NAMES]
    titles = {title.lower().removeprefix("the "): title for title in every}
    return titles, re.compile(rf"(?:\bthe )?'?(?:the )?\b({'|'.join(titles)})\b(?:'(?!s))?")
