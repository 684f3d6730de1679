"""What may follow a number without changing it: a unit such as `m/s^2`, or what is counted, such as `eggs`.

Units are never converted. They only tell `5 cm` from `5 km`.
"""

import re
from collections import Counter

from treegym_retool.notation import is_word, untext

Unit = frozenset[tuple[str, int]]
"""Names with their exponents. Empty if there is no unit."""

# The spellings of one unit are joined by slashes.
_SPELLINGS = """
    m/meter/metre cm/centimeter/centimetre mm/millimeter/millimetre km/kilometer/kilometre nm/nanometer
    in/inch/inches ft/foot/feet yd/yard mi/mile g/gram kg/kilogram mg/milligram lb/lbs/pound/£/gbp oz/ounce
    L/l/liter/litre ml/milliliter/millilitre gal/gallon s/sec/second ms/millisecond min/minute h/hr/hrs/hour
    day week month yr/year N/newton J/joule W/watt V/volt A/amp/ampere K/kelvin Pa/pascal Hz/hertz mol/mole
    C/celsius F/fahrenheit ohm/omega/Ω °/deg/degree rad/radian %/percent/pct $/dollar/usd €/euro/eur ¥/yen
    ₹/rupee cent/¢ eV kJ kW kWh kPa kHz MHz GHz kcal cc GB MB
"""
_NAMES = {
    name.lower() if len(name) > 1 else name: group.split("/")[0]
    for group in _SPELLINGS.split()
    for name in group.split("/")
}
_CHANGES_THE_VALUE = re.compile(
    r"or|and|not?|nor|but|if|maybe|perhaps|possibly|either|else|least|most|than|plus|minus|negative"
    r"|below|factorial|root|sqrt|pi|log|ln|sin|cos|tan|exp|power|halved|doubled|tripled"
    r"|wrong|incorrect|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|halves|(?:third|fourth|fifth|tenth)s"
    r"|(?:dozen|hundred|thousand|\w+illion)(?:th)?s?|bn|k|[eixyz]",
)
_TOKEN = re.compile(r"([^\W\d_]+|[°%$£€¥₹¢])(?: ?\^ ?(?:\{ ?(-?\d) ?\}|(-?\d)))?|(/)|\\cdot|[ ().'-]")
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "squared": 2, "cubed": 3}


def read_unit(text: str) -> Unit | None:
    """None if the text is more than a unit, as `or 19` and `factorial` are."""
    text = re.sub(r"\\(?=mu|Omega|\$)", "", untext(text))
    text = re.sub(r"\b([ap])\. ?m\b", r"\1m", text, flags=re.IGNORECASE)
    text = re.sub(r"_\{?\\odot\}?", "sun", text)
    text = re.sub(r"\bmph\b", "mi/h", re.sub(r"\bkph\b", "km/h", text))
    if _TOKEN.sub("", text) or text.startswith(("/", "-", "'", "\\")):
        return None
    powers: Counter[str] = Counter()
    sign, power, last = 1, 1, None
    for word, braced, bare, slash in _TOKEN.findall(text):
        if slash or word == "per":
            sign = -1
        elif word in ("squared", "cubed"):
            if last is None:
                return None
            powers[last] *= _POWERS[word]
        elif word in _POWERS:
            power = _POWERS[word]
        elif word:
            if word != "K" and changes_the_value(word):
                return None
            last = _name(word)
            powers[last] += sign * power * int(braced or bare or 1)
            power = 1
    if powers.keys() & {"C", "F"}:
        del powers["°"]
    return frozenset(powers.items())


def changes_the_value(word: str) -> bool:
    return bool(_CHANGES_THE_VALUE.fullmatch(word.lower()))


def starts_with_unit(text: str, letters: bool) -> bool:
    """Whether text outside `\\text{}` is a unit and not variables. With `letters`, ` m` is a unit too."""
    found = re.match(r"( ?)\(?([^\W\d_]+)", text)
    if not found:
        return True
    space, word = found.groups()
    if len(word) == 1 and word.isascii():
        return bool(re.match(r" ?(?:[ap]\.m|[MRL]_\{?\\odot)", text)) or (
            letters and bool(space) and word in _NAMES
        )
    if word.lower() in ("am", "pm", "sq", "mph", "kph") or not word.isascii():
        return True
    return (_name(word) in _NAMES.values() and (bool(space) or word != "mg")) or (
        bool(space) and is_word(word)
    )


def agree(first: Unit, second: Unit) -> bool:
    """Either side may leave out the unit, or some of the words in `large duck eggs`."""
    fewer, more = sorted((first, second), key=len)
    extra = (name for name, _ in more - fewer)
    return not fewer or (
        fewer <= more and all(name not in _NAMES.values() and is_word(name) for name in extra)
    )


def _name(word: str) -> str:
    if len(word) == 1:
        return _NAMES.get(word, word)
    lower = word.lower()
    singular = re.sub(r"(?<=...)(?:(?<=[sxh])es|(?<!s)s)$", "", lower)
    return _NAMES.get(lower) or _NAMES.get(singular) or (singular if is_word(word) or lower == "pm" else word)
