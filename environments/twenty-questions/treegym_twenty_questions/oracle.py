"""A player that wins by asking. It knows the table and the category, and learns the rest from the answers."""

import functools
import random
from collections import Counter

from treegym_twenty_questions import table, words
from treegym_twenty_questions.guesses import Secret
from treegym_twenty_questions.table import Noun

MOST_TURNS = 10
"""It never needs more."""


class Asker:
    def __init__(self, category: str, seed: int) -> None:
        self._category = category
        self._seed = seed

    @classmethod
    def sure_of(cls, secret: Secret, turns: int, seed: int) -> "Asker | None":
        """A player for this game, or None if asking might not win it."""
        noun = table.nouns().get(" ".join(words.bare(secret.name)))
        known = noun is not None and noun.category == secret.category.lower()
        return cls(secret.category.lower(), seed) if known and turns >= MOST_TURNS else None

    def next_question(self, asked: list[tuple[str, bool | None]]) -> str:
        candidates = [noun for noun in table.nouns().values() if noun.category == self._category]
        for question, answer in asked:
            if attribute := table.attribute_of(question):
                candidates = [noun for noun in candidates if noun.has(attribute) is answer] or candidates
        if len(candidates) == 1:
            return guess_of(candidates[0].name)
        rng = random.Random(f"{self._seed} {len(asked)}")
        return table.questions()[rng.choice(_best_attributes(tuple(candidates)))]


@functools.lru_cache(maxsize=4096)
def _best_attributes(candidates: tuple[Noun, ...]) -> list[str]:
    """Those that leave the fewest candidates at worst, and then rely least on an n/a."""
    costs = {}
    for attribute in table.questions():
        groups = Counter(noun.has(attribute) for noun in candidates)
        costs[attribute] = max(groups[True], groups[False], 2 * groups[None]), groups[None]
        if len(groups) == 1:
            del costs[attribute]
    lowest = min(costs.values())
    return [attribute for attribute, cost in costs.items() if cost == lowest]


def guess_of(name: str) -> str:
    noun = table.nouns()[name]
    article = "" if "uncounted" in noun.labels else "an " if name[0] in "aeiou" else "a "
    return f"Is it {article}{name}?"
