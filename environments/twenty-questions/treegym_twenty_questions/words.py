"""English at the level of words: which spellings count as the same noun."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator

ARTICLES = ("a", "an", "the", "some")
NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six"),
    *("seven", "eight", "nine", "ten", "eleven", "twelve"),
)
KINDS = (
    *("thing", "object", "item", "device", "animal", "creature", "person", "character", "food", "vehicle"),
    *("garment", "tool", "instrument", "place", "location"),
)
"""What a player calls the secret, as in "Is the animal big?"."""

_IRREGULAR = {
    "mouse": "mice",
    "louse": "lice",
    "goose": "geese",
    "foot": "feet",
    "tooth": "teeth",
    "man": "men",
    "child": "children",
    "person": "people",
    "ox": "oxen",
    "cactus": "cacti",
    "fungus": "fungi",
    "octopus": "octopi",
    "hippopotamus": "hippopotami",
    "quiz": "quizzes",
}
_ENDS_IN_VES = re.compile(r"(kni|wi|li)fe$|(lea|loa|wol|el|cal|hal|scar|dwar|thie|hoo)f$")
# Plurals that name something other than their singular.
_PLURAL_ONLY = {"glasses", "shorts", "tights", "jeans", "pants", "news", "spectacles", "woods", "briefs"}


def split(text: str) -> list[str]:
    """Lower-case words, without accents or punctuation. `C++` and `C#` stay apart from `C`."""
    if not text.isascii():
        text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.findall(r"[^\W_]+[+#]*", re.sub("['’]", "", text.casefold()).replace("&", " and "))


def expand(parts: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """Every reading of words with alternatives: `in sea/ocean` is `in sea` and `in ocean`."""
    return itertools.product(*(part.split("/") for part in parts))


def bare(name: str) -> list[str]:
    """A name's words, less its article."""
    parts = split(name)
    return parts[1:] if len(parts) > 1 and parts[0] in ARTICLES else parts


def key(name: str) -> str:
    """One spelling for `Spider Man`, `spider-man` and `the Spiderman`."""
    return "".join(bare(name))


def plurals(word: str) -> set[str]:
    if re.search("(s|x|z|sh)$", word):
        forms = {word + "es"}
    elif re.search("(ch|o)$", word):
        forms = {word + "es", word + "s"}
    elif re.search("[^aeiou]y$", word):
        forms = {word[:-1] + "ies", word + "s"}
    else:
        forms = {word + "s", _ENDS_IN_VES.sub(r"\1\2ves", word)} - {word}
    forms |= {word.removesuffix(one) + many for one, many in _IRREGULAR.items() if word.endswith(one)}
    return forms - _PLURAL_ONLY


def same_noun(first: str, second: str) -> bool:
    """Whether two keys are equal, or one is the other's plural."""
    return first == second or first in plurals(second) or second in plurals(first)
