"""Questions of size, weight and number. A size is one of ten classes, so a close call gets None."""

import math
import re
from collections.abc import Callable

from treegym_twenty_questions import table, words
from treegym_twenty_questions.table import Noun

Fact = Callable[[Noun], bool | None]

_YARDSTICKS = {
    words.key(name): size
    for size, names in {
        1: "coin|penny|quarter|marble|pea|thumb|finger|golf ball|key|paperclip|insect|ant",
        2: "hand|palm|fist|phone|smartphone|cell phone|mobile phone"
        "|tennis ball|baseball|cup|pen|credit card|rat",
        3: "book|shoe|shoebox|loaf of bread|brick|bottle|water bottle|sheet of paper|laptop"
        "|squirrel|purse|handbag|drawer|head",
        4: "breadbox|basketball|football|soccer ball|microwave|microwave oven|backpack|bag|briefcase|baby",
        5: "suitcase|child|dishwasher|goat|wolf",
        6: "person|human|human being|man|woman|adult|me|you|door|deer",
        7: "van|suv|small car",
        8: "room|school bus",
        9: "house|building",
        10: "football field|city block|town|city",
    }.items()
    for name in names.split("|")
}
# The least and the most of each size class: its longest side in metres, and its weight in kilograms.
_METRES = [
    (0, 0.08),
    (0.03, 0.3),
    (0.1, 0.7),
    (0.2, 1.5),
    (0.4, 2),
    (0.9, 3),
    (1.5, 6),
    (3, 15),
    (8, 1e4),
    (50, 1e7),
]
_KILOS = [
    (0, 0.2),
    (0, 1),
    (0, 3),
    (0.1, 20),
    (0.3, 100),
    (5, 400),
    (100, 6e3),
    (200, 7e4),
    (200, 1e9),
    (1e5, 1e20),
]
_UNITS = {
    unit: (ranges, factor)
    for ranges, units in (
        (
            _METRES,
            {
                "cm centimeter centimetre": 0.01,
                "inch inche": 0.0254,
                "foot feet ft": 0.305,
                "m meter metre": 1,
            },
        ),
        (
            _KILOS,
            {"g gram": 0.001, "ounce oz": 0.028, "pound lb": 0.454, "kg kilo kilogram": 1, "ton tonne": 1000},
        ),
    )
    for names, factor in units.items()
    for unit in names.split()
}
_COUNTS = {
    "leg": {"bee": 6, "spider": 8},
    "wheel": {"unicycle": 1, "wheelbarrow": 1},
    "string": {"guitar": 6, "banjo": 5, "ukulele": 4, "violin": 4, "cello": 4, "double bass": 4, "sitar": 19}
    | {"harp": 47, "piano": 230, "harpsichord": 120},
}
_SEATS = {
    **dict.fromkeys(
        ("bicycle", "unicycle", "skateboard", "wheelchair", "tractor", "bulldozer", "forklift"), (1, 1)
    ),
    **dict.fromkeys(("motorcycle", "snowmobile", "sled", "glider", "jet ski", "canoe", "truck"), (1, 3)),
    **dict.fromkeys(("car", "ambulance", "fire engine", "tank", "stagecoach", "helicopter"), (3, 9)),
    **dict.fromkeys(("bus", "train", "tram", "ferry", "submarine", "airplane"), (21, 1000)),
}

_MORE = "bigger|larger|heavier|taller|longer|wider|more|greater"
_LESS = "smaller|lighter|shorter|tinier|less|fewer"
_BOUND = (
    rf"(?:(?:(?:({_MORE})|({_LESS})) than|(over|above)|(under|below)|(at least)|(at most|up to)"
    r"|exactly|only|just) )?"
)
_NUMBER = rf"(\d+|an?|a single|a hundred|{'|'.join(words.NUMBERS)})"
_OPENING = (
    r"(?:(?:is|are|does|do|can|could|would|will|it|they|you|i|be|its|size|weight|much|any|a lot|\w+ly) )*"
)
_COMPARISON = re.compile(rf"{_OPENING}(weighs? )?(?:({_MORE})|{_LESS})(?: in size)? than (.+?)(?: in size)?")
_SAME_SIZE = re.compile(
    rf"{_OPENING}(?:about |around )?(?:the (?:same )?size (?:of|as)|as (?:big|large|small) as) (.+)"
)
_FITS = re.compile(
    rf"{_OPENING}(?:small enough to )?fits?(?: it)?(?: \w+ly)? (?:in|inside|into|within)(?: of)? (.+)"
)
_AMOUNT = re.compile(rf"{_OPENING}(?:weighs? )?{_BOUND}{_NUMBER} ?(\w+?)s?(?: long| tall| high| in \w+)?")
_COUNT = re.compile(
    rf"{_OPENING}(?:has|have|(?:walk|run|move|stand)s? on|carry|hold|seat|transport|(?:\w+ )?for) "
    rf"{_BOUND}{_NUMBER}( or more)? (leg|wheel|string|person|people|passenger|rider)s?"
    r"(?: at (?:a time|once))?"
)
_PLAIN_NAME = re.compile(
    r"\b(?:an?|the|your|my|one|typical|average|standard|normal|regular|ordinary|common|sized?|grown"
    r"|adult(?= )|human(?= (?!being))|house(?= )|household|domestic|palm of|(?<=size )of) "
)


def fact_in(text: str) -> Fact | None:
    """`text` is a whole question, as `gist.plain` returns it."""
    if match := _COUNT.fullmatch(text):
        *bounds, number, or_more, part = match.groups()
        bounds[4] = bounds[4] or or_more
        return lambda noun: _holds(_count(noun, part), bounds, _number(number))
    if (match := _AMOUNT.fullmatch(text)) and match[8] in _UNITS and any(bounds := list(match.groups()[:6])):
        (ranges, factor), amount = _UNITS[match[8]], _number(match[7])
        return lambda noun: _holds(ranges[noun.size - 1], bounds, amount * factor)
    if (match := _COMPARISON.fullmatch(text)) and (size := _size_of(match[3])):
        other, more = table.noun_called(_PLAIN_NAME.sub("", match[3])), bool(match[2])
        # Size says less about weight or height, so those need a class in between.
        margin = 1 if re.search("(?:bigger|larger|smaller) ", text) else 2
        return lambda noun: noun is not other and _differs(noun.size - size, margin, more)
    if (match := _FITS.fullmatch(text)) and (size := _size_of(match[1])):
        return lambda noun: _differs(noun.size - size, 1, more=False)
    if (match := _SAME_SIZE.fullmatch(text)) and (size := _size_of(match[1])):
        return lambda noun: None if abs(noun.size - size) == 1 else noun.size == size
    return None


def _size_of(name: str) -> int:
    """Its size class, or 0 if unknown."""
    for wording in (name, _PLAIN_NAME.sub("", name)):
        if size := _YARDSTICKS.get(words.key(wording)):
            return size
        if noun := table.noun_called(wording):
            return noun.size
    return 0


def _differs(classes: int, margin: int, more: bool) -> bool | None:
    return None if abs(classes) < margin else (classes > 0) == more


def _number(word: str) -> int:
    if word in words.NUMBERS:
        return words.NUMBERS.index(word)
    return int(word[:9]) if word.isdecimal() else 100 if "hundred" in word else 1


def _count(noun: Noun, part: str) -> tuple[float, float]:
    """The least and the most that it has."""
    if part not in _COUNTS:
        return _SEATS.get(noun.name, (0, math.inf))
    if count := _COUNTS[part].get(noun.name):
        return count, count
    if noun.has(f"{part}s") is False:
        return 0, 0
    two, four = noun.has(f"two_{part}s"), noun.has(f"four_{part}s")
    if two or four:
        return (2, 2) if two else (4, 4)
    return (2, 4) if two is None else (4, math.inf) if four is None and part == "wheel" else (0, math.inf)


def _holds(ends: tuple[float, float], bounds: list[str | None], amount: float) -> bool | None:
    """Whether every value between `ends` is within the bound, or none is."""
    more, less, over, under, at_least, at_most = bounds
    if more or over or at_most:
        verdicts = {(end > amount) != bool(at_most) for end in ends}
    elif less or under or at_least:
        verdicts = {(end < amount) != bool(at_least) for end in ends}
    else:
        verdicts = {ends[0] <= amount <= ends[1], ends[0] == amount == ends[1]}
    return verdicts.pop() if len(verdicts) == 1 else None
