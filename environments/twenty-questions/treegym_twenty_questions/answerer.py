"""The default answerer. It answers only a question whose every word it understands, and otherwise None."""

import re

from treegym_twenty_questions import spelling, table, words
from treegym_twenty_questions.guesses import LEAD, Secret

_COMPARISON = re.compile(r"(?:is it|are they) (?:usually |typically )?(bigger|larger|smaller) than (.+)")
_GUESS = re.compile(
    r"(?:(?:is it|are they|could it be) )?((?:an? |the )?)(?:(?:type|kind|sort|pair) of )?(.+)"
)
_ALSO_THINGS = {"orange", "fly", "glass", "farm", "garden", "kitchen", "keyboard", "sea", "stone", "string"}
_YARDSTICKS = {
    "coin": 1,
    "hand": 2,
    "your hand": 2,
    "my hand": 2,
    "fist": 2,
    "phone": 2,
    "book": 3,
    "shoe": 3,
    "shoebox": 3,
    "loaf of bread": 3,
    "breadbox": 4,
    "bread box": 4,
    "basketball": 4,
    "football": 4,
    "person": 6,
    "human": 6,
    "man": 6,
    "me": 6,
    "house": 9,
}


def answer(question: str, secret: Secret) -> bool | None:
    text = " ".join(words.split(question))
    text = re.sub(LEAD, "", text, count=1)
    subjects = "|".join(map(re.escape, ["secret", "thing", "object", *words.split(secret.category)[-1:]]))
    text = re.sub(rf"^(\w+) (?:the|this|your) (?:{subjects})(?: you(?: a)?re thinking of)? ", r"\1 it ", text)
    if (spelled := spelling.answer(text, secret.name)) is not None:
        return spelled
    if (simple := _simple(text, secret)) is not None:
        return simple
    if " not " in text:
        return None if (plain := _simple(text.replace(" not ", " ", 1), secret)) is None else not plain

    # "Is it red or green?", "Is it a dog, a cat or a cow?", "Is it a bird that swims?"
    either = " or " in text
    if either and re.search(" (and|that|which) ", text):
        return None
    if either and "," in question:
        text = " ".join(words.split(re.sub(",(?: or)?", " or ", question)))
    parts = re.split(" (?:or|and|that|which) ", text)
    if len(parts) == 1 or " than " in text:
        return None
    verdicts = {_simple(part, secret) for part in parts}
    return either if either in verdicts else None if None in verdicts else not either


def _simple(text: str, secret: Secret) -> bool | None:
    noun = table.entry_for(secret.name, secret.category)
    if comparison := _COMPARISON.fullmatch(text):
        other = table.noun_called(comparison[2])
        size = other.size if other else _YARDSTICKS.get(" ".join(words.bare(comparison[2])))
        if secret.is_called(comparison[2]):
            return False
        if noun is None or size is None or size == noun.size:
            return None
        return (noun.size < size) == (comparison[1] == "smaller")

    if not (guess := _GUESS.fullmatch(text)):
        return None
    article, name = guess.groups()
    if secret.is_called(name) or table.gist(text) == (table.gist(secret.category) or None):
        return True
    attribute, named = table.attribute_of(text), table.noun_called(name)
    if named:
        return named is noun
    if article and name in _ALSO_THINGS:  # "Is it an orange?" is a guess, and "Is it orange?" is not
        return False
    if attribute and attribute == table.attribute_of(secret.category):
        return True
    if noun is None:
        return None
    if attribute:
        return noun.has(attribute)

    # "Is it a wild animal?"
    adjective, _, kind = name.partition(" ")
    first, second = table.attribute_of(adjective), table.attribute_of(kind)
    if article and first and second:
        verdicts = {noun.has(first), noun.has(second)}
        return False if False in verdicts else None if None in verdicts else True
    return None
