"""The built-in nouns and what is true of them, read from `nouns.toml` and `attributes.toml`."""

import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treegym_twenty_questions import words

COLOURS = frozenset(
    ["red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "grey", "black", "white"]
)

_SKIPPED = re.compile(
    r"\b(?:(?:type|kind|sort|form|piece|item|article|species|member) of|able to|known (?:for|to)|considered"
    r"|is|are|does|do|can|could|would|will|be|it|its|this|they|them|a|an|the|some|any|your|something|thing"
    r"|usually|typically|commonly|normally|often|mainly|mostly|primarily|generally|also|perhaps|maybe"
    r"|found|located|kept|seen|used|made|live|lives)\b"
)
_SYNONYMS = {
    **dict.fromkeys(("on", "at", "inside"), "in"),
    **dict.fromkeys(("has", "contain", "contains", "with"), "have"),
    **dict.fromkeys(("i", "we", "people", "humans", "one"), "you"),
    "from": "of",
    "color": "colour",
}


@dataclass(frozen=True)
class Noun:
    name: str
    aliases: tuple[str, ...]
    category: str
    split: str
    size: int
    labels: frozenset[str]

    def has(self, attribute: str) -> bool | None:
        """None where it varies. A noun with no colour listed comes in any."""
        if attribute in self.labels:
            return True
        if f"{attribute}?" in self.labels or (attribute in COLOURS and not self.labels & COLOURS):
            return None
        return False


def gist(text: str) -> str:
    """A question less its small words: "Is it usually found in the kitchen?" is "in kitchen"."""
    parts = _SKIPPED.sub("", " ".join(words.split(text)).replace("out of", "of")).split()
    return " ".join(re.sub("ies$", "y", _SYNONYMS.get(part, part)).removesuffix("s") for part in parts)


@functools.cache
def nouns() -> dict[str, Noun]:
    """By name. Every fifth noun of a category is in `test`."""
    result = {}
    for category, entries in _read("nouns.toml").items():
        shared = {category, *entries.pop("_all").split()}
        for number, (names, line) in enumerate(entries.items(), 1):
            name, *aliases = names.split("|")
            size, *own = line.split()
            # A later label replaces an earlier one for the same attribute.
            latest = {label.strip("-?"): label for label in (*_size_labels(int(size)), *shared, *own)}
            labels = frozenset(label for label in latest.values() if not label.startswith("-"))
            split = "train" if number % 5 else "test"
            result[name] = Noun(name, tuple(aliases), category, split, int(size), labels)
    return result


@functools.cache
def questions() -> dict[str, str]:
    """Each attribute's plain question."""
    return {attribute: line.partition("|")[0] for attribute, line in _read("attributes.toml").items()}


def attribute_of(text: str) -> str | None:
    return _attributes_by_gist().get(gist(text))


def noun_called(name: str) -> Noun | None:
    return _nouns_by_key().get(words.key(name))


def entry_for(name: str, category: str) -> Noun | None:
    """The table's noun of this name, if it is in this category: a computer's mouse is not the animal."""
    noun, attribute = noun_called(name), attribute_of(category)
    return noun if noun and attribute and noun.has(attribute) else None


def _size_labels(size: int) -> set[str]:
    return {
        *(["small"] if size <= 3 else ["small?"] if size <= 5 else []),
        *(["big"] if size >= 6 else ["big?"] if size == 5 else []),
        *(["handheld"] if size <= 3 else ["handheld?"] if size == 4 else []),
        *(["pocket"] if size == 1 else ["pocket?"] if size == 2 else []),
        *(["heavy"] if size >= 7 else ["heavy?"] if size >= 5 else []),
    }


@functools.cache
def _attributes_by_gist() -> dict[str, str]:
    lines = _read("attributes.toml")
    return {gist(wording): attribute for attribute, line in lines.items() for wording in line.split("|")}


@functools.cache
def _nouns_by_key() -> dict[str, Noun]:
    keys = {words.key(name): noun for noun in nouns().values() for name in (noun.name, *noun.aliases)}
    return {plural: noun for key, noun in keys.items() for plural in words.plurals(key)} | keys


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
