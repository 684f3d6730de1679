"""The built-in nouns and what is true of them, read from the TOML files beside this one."""

import functools
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treegym_twenty_questions import gist, words

COLOURS = frozenset(
    ["red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "grey", "black", "white"]
)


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


def either(verdicts: Iterable[bool | None]) -> bool | None:
    found = set(verdicts)
    return True if True in found else None if None in found else False


def each(verdicts: Iterable[bool | None]) -> bool | None:
    found = set(verdicts)
    return False if False in found else None if None in found else True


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
    for attribute, line in _read("facts.toml").items():
        for term in line.split(", "):
            for noun, covered in _covered(term.strip("-?"), result):
                had = noun.has(attribute)
                if term.endswith("?"):
                    has = None if covered is not False and (not had or term[:-1] in result) else had
                elif term.startswith("-"):
                    has = each([had, None if covered is None else not covered])
                else:
                    has = either([had, covered])
                if has is not had:
                    label = {True: {attribute}, None: {f"{attribute}?"}, False: set()}[has]
                    labels = noun.labels - {attribute, f"{attribute}?"} | label
                    result[noun.name] = replace(noun, labels=labels)
    return result


def _covered(term: str, known: dict[str, Noun]) -> list[tuple[Noun, bool | None]]:
    """The nouns that a term of `facts.toml` covers, or may."""
    if term in known:
        return [(known[term], True)]
    covered: list[tuple[Noun, bool | None]] = [(noun, True) for noun in known.values()]
    for attribute in term.split("+") if term != "*" else ():
        if attribute not in questions():
            raise ValueError(f"facts.toml names `{attribute}`, which is no noun and no attribute")
        maybe = ((noun, so_far, noun.has(attribute)) for noun, so_far in covered)
        covered = [(noun, so_far and has) for noun, so_far, has in maybe if has is not False]
    return covered


@functools.cache
def questions() -> dict[str, str]:
    """Each attribute's plain question."""
    return {attribute: line.partition("|")[0] for attribute, line in _read("attributes.toml").items()}


@functools.lru_cache(maxsize=1024)
def attribute_of(text: str) -> str | None:
    return _attributes_by_gist().get(gist.gist(gist.plain(text)))


def meaning_of(phrase: tuple[str, ...]) -> tuple[str, str]:
    """The attribute or else the noun that some words of a gist stand for. What they are not is empty."""
    if attribute := _attributes_by_gist().get(phrase):
        return attribute, ""
    return "", _names_by_gist().get(phrase, "")


def wordings() -> list[tuple[tuple[str, ...], str]]:
    """The gist of each wording, with its attribute."""
    return [
        (gist.gist(gist.plain(" ".join(parts))), attribute)
        for attribute, line in _read("attributes.toml").items()
        for wording in line.split("|")
        for parts in words.expand(wording.split())
    ]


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
def _attributes_by_gist() -> dict[tuple[str, ...], str]:
    return dict(wordings())


@functools.cache
def _names_by_gist() -> dict[tuple[str, ...], str]:
    named = ((name, noun) for noun in nouns().values() for name in (noun.name, *noun.aliases))
    return {gist.gist(name): noun.name for name, noun in named}


@functools.cache
def _nouns_by_key() -> dict[str, Noun]:
    keys = {words.key(name): noun for noun in nouns().values() for name in (noun.name, *noun.aliases)}
    return {plural: noun for key, noun in keys.items() for plural in words.plurals(key)} | keys


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
