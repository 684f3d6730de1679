"""Questions about how the secret is written. They need no table, so they work for any noun."""

import operator
import re
from collections.abc import Callable

from treegym_twenty_questions import words

_PLACES = {"first": 0, "second": 1, "third": 2, "fourth": 3, "fifth": 4, "sixth": 5, "last": -1}
_COMPARE: dict[str | None, Callable[[int, int], bool]] = {
    None: operator.eq,
    "exactly": operator.eq,
    "more than": operator.gt,
    "longer than": operator.gt,
    "over": operator.gt,
    "fewer than": operator.lt,
    "less than": operator.lt,
    "shorter than": operator.lt,
    "under": operator.lt,
    "at least": operator.ge,
    "at most": operator.le,
}

_NAME = r"(?:it|(?:its|the) (?:secret )?(?:name|word|answer))"
_ALPHABET = r"(?: in the alphabet| alphabetically| in alphabetical order)?"
_EDGE = re.compile(rf"does {_NAME} (start|begin|end) (?:with|in) (.+?){_ALPHABET}")
_PLACE = re.compile(
    rf"(?:is|does) (?:the|its) ({'|'.join(_PLACES)}) letter(?: of {_NAME})?(?: come)? (.+?){_ALPHABET}"
)
_CONTAINS = re.compile(
    rf"does {_NAME} (?:contain|have|include) (?:the letters? (\w+)|(?:an? )?(\w))(?: in {_NAME})?"
    rf"|is (?:there )?(?:the letter|an?) (\w) in {_NAME}"
)
_COUNT = re.compile(
    rf"(?:does {_NAME} (?:have|contain)|is {_NAME}) (?:({'|'.join(filter(None, _COMPARE))}) )?"
    rf"(\d{{1,3}}|a single|{'|'.join(words.NUMBERS)}) (letter|word)s?(?: long| in {_NAME})?"
)
_ORDER = re.compile(rf"(?:does {_NAME} come|is {_NAME}) (before|after) (.+?)({_ALPHABET}| in the dictionary)")
_TOPIC = re.compile(
    r"\b(?:letters?|spell\w*|spelt|alphabet\w*|dictionary|vowels?|consonants?|syllables?|rhym\w+|anagram"
    r"|prefix|suffix|initials?|(?:start|begin|end)(?:s|ing|ning)? (?:with|in)|(?:\d+|one|two|three) words?"
    r"|(?:its|the) (?:name|word) (?:\w+ ){0,3}(?:long|short|than|words?|characters|contain|have|come))\b"
)


def is_about_spelling(question: str) -> bool:
    """Also true of wordings that `answer` cannot read, which a model as the answerer could."""
    return bool(_TOPIC.search(question)) or answer(question, "a") is not None


def answer(question: str, name: str) -> bool | None:
    """`question` is lower-case words. The name's article, spaces and punctuation do not count."""
    letters = words.key(name)
    if match := _EDGE.fullmatch(question):
        at_end = match[1] == "end"
        if run := re.fullmatch(r"(?:the letters )?(\w{2,4})|the letters (\w+)", match[2]):
            return (letters.endswith if at_end else letters.startswith)(run[1] or run[2])
        return _is_letter(letters[-1 if at_end else 0], match[2])
    if match := _PLACE.fullmatch(question):
        place = _PLACES[match[1]]
        return place < len(letters) and _is_letter(letters[place], match[2])
    if match := _CONTAINS.fullmatch(question):
        return (match[1] or match[2] or match[3]) in letters
    if match := _COUNT.fullmatch(question):
        number = match[2].replace("a single", "one")
        count = len(letters if match[3] == "letter" else words.bare(name))
        return _COMPARE[match[1]](
            count, words.NUMBERS.index(number) if number in words.NUMBERS else int(number)
        )
    if (match := _ORDER.fullmatch(question)) and (match[3] or question.startswith("does")):
        other = words.key(re.sub("^the (word|letter) ", "", match[2]))
        return letters < other if match[1] == "before" else letters > other
    return None


def _is_letter(letter: str, description: str) -> bool | None:
    if description in ("a vowel", "a consonant"):
        return letter.isalpha() and (letter in "aeiou") == (description == "a vowel")
    description = re.sub(r"\b(?:the|a) letter ", "", description)
    if match := re.fullmatch(r"(?:between|from|in the range) (\w) (?:and |to |through )?(\w)", description):
        return match[1] <= letter <= match[2]
    if match := re.fullmatch(r"(before|after) (\w)", description):
        return letter < match[2] if match[1] == "before" else letter > match[2]
    if match := re.fullmatch(r"in the (first|second) half(?: of the alphabet)?", description):
        return (letter <= "m") == (match[1] == "first")
    if match := re.fullmatch(r"(?:an? )?(\w)", description):
        return letter == match[1]
    if re.fullmatch(r"(\w )+or \w", description):
        return letter in description.split()
    return None
