"""Numbers as they are written out: `1,000`, `6.1e23`, `2\\frac{1}{2}`, `£18`, `60°`. Nothing is computed."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from treegym_retool import units
from treegym_retool.notation import untext

Form = Literal["plain", "scientific", "fraction", "division"]
"""A fraction is in lowest terms. A division, such as 36/2, is not."""

_MIN_DIGITS = 6  # of a rounded decimal that stands for an exact value
_FLOAT_ERROR = Fraction(1, 10**15)
_MARK = "\x1f"  # where a `\text{}` began
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+"
# Exponents have at most four digits, so that no value takes long to build.
_TEN_TO = r"10 ?\^ ?[{(]? ?(?P<power>[-+]? ?\d{1,4})(?!\d)(?: ?[})])?"
DECIMAL = re.compile(
    rf"(?P<digits>{_DIGITS})(?:[eE](?P<e>[-+]?\d{{1,4}})(?!\d)| ?(?:\\times|\\cdot|[*x]) ?{_TEN_TO})?"
)
_POWER_OF_TEN = re.compile(_TEN_TO)
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_FRACTION = re.compile(
    r"(?:(\d+) ?)?\\frac ?\{ ?(-?[\d,]+) ?\} ?\{ ?(-?[\d,]+) ?\}|(?:(\d+) )?(\d+) ?[/:] ?(-?\d+)"
)
_PREFIX = re.compile(rf"([-+]?) ?(?:\\?([$£€¥₹])|(USD|EUR|GBP))?[ {_MARK}]*([-+]?) ?")
_ORDINAL = re.compile(rf"{_MARK}?(?:st|nd|rd|th)\b|\^\{{{_MARK}?(?:st|nd|rd|th)\}}")
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES["trillion"] = 10**12
_SCALE = re.compile(rf"[ {_MARK}]*({'|'.join(_SCALES)})s?\b", re.IGNORECASE)


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    form: Form
    rounding: Fraction
    """How far from `value` an exact number may be, if this is a long decimal. Otherwise 0."""
    unit: units.Unit
    scale: str
    """A word such as `million`, which `value` does not include."""


def read_quantity(text: str, letters: bool = False) -> Quantity | None:
    """The one number that tidy `text` states. With `letters`, `5 m` has a unit, and no variable."""
    text = untext(text, _MARK)
    prefix = _PREFIX.match(text)
    assert prefix
    if (prefix[1] and prefix[4]) or not (number := _read_number(text[prefix.end() :])):
        return None
    value, form, rounding, rest = number
    if ordinal := _ORDINAL.match(rest):
        rest = rest[ordinal.end() :]
    if scale := _SCALE.match(rest):
        rest = rest[scale.end() :]
    if not rest.lstrip(" ").startswith(_MARK) and not units.starts_with_unit(rest, letters):
        return None
    unit = units.read_unit(rest.replace(_MARK, " "))
    if unit is None:
        return None
    unit |= units.read_unit(prefix[2] or prefix[3] or "") or frozenset()
    sign = -1 if "-" in (prefix[1], prefix[4]) else 1
    return Quantity(sign * value, form, rounding, unit, scale[1].lower() if scale else "")


def same_quantity(expected: Quantity, given: Quantity, problem: str) -> bool:
    if not units.agree(expected.unit, given.unit):
        return False
    slack = _slack(expected, given)
    return any(
        abs(expected.value * first - given.value * second) <= slack * min(first, second)
        for first in _factors(expected, given, problem)
        for second in _factors(given, expected, problem)
    )


def read_decimal(match: re.Match[str]) -> tuple[Fraction, Fraction]:
    """The value and the `rounding` of a match of DECIMAL."""
    digits = match["digits"].replace(",", "")
    power = Fraction(10) ** int((match["e"] or match["power"] or "0").replace(" ", ""))
    value, places = Fraction(digits) * power, len(digits.partition(".")[2])
    if not places or len(digits.replace(".", "").lstrip("0")) < _MIN_DIGITS:
        return value, Fraction(0)
    return value, max(power / 10**places / 2, value * _FLOAT_ERROR)


def _slack(expected: Quantity, given: Quantity) -> Fraction:
    """How far apart they may be: a decimal may round a fraction that never ends, or be a printed float."""
    sides = (expected, given)
    if any(pow(10, 20_000, side.value.denominator) for side in sides):
        return max(side.rounding for side in sides)
    noise = 4 * _FLOAT_ERROR * abs(expected.value)
    return noise if any(0 < side.rounding <= noise < 1e-9 for side in sides) else Fraction(0)


def _factors(side: Quantity, other: Quantity, problem: str) -> list[Fraction]:
    """9% is 9 or 0.09. `8 million` is 8 only where the problem counts in millions."""
    if side.scale:
        counts_in_it = not other.scale and re.search(
            rf"\b(?:in|many|of) {side.scale}", problem, re.IGNORECASE
        )
        return [Fraction(_SCALES[side.scale]), *([Fraction(1)] if counts_in_it else [])]
    return [Fraction(1), *([Fraction(1, 100)] if ("%", 1) in side.unit and not other.unit else [])]


def _read_number(text: str) -> tuple[Fraction, Form, Fraction, str] | None:
    """The value, form and rounding of the unsigned number that starts the text, and the text after it."""
    exact = Fraction(0)
    if match := _REPEATING.match(text):
        whole, fixed, cycle = match.groups()
        tail = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed))
        return Fraction(f"0{whole}.{fixed}") + tail, "fraction", exact, text[match.end() :]
    if match := _FRACTION.match(text):
        parts = match.groups()[:3] if match[2] else match.groups()[3:]
        if not all(re.fullmatch(rf"-?(?:{_DIGITS})", part) for part in parts[1:]):
            return None
        units_, top, bottom = (int((part or "0").replace(",", "")) for part in parts)
        if not bottom or (parts[0] and not 0 < top < bottom):
            return None
        form: Form = "fraction" if math.gcd(top, bottom) == 1 and abs(bottom) > 1 else "division"
        return units_ + Fraction(top, bottom), form, exact, text[match.end() :]
    if match := _POWER_OF_TEN.match(text):
        return Fraction(10) ** int(match["power"].replace(" ", "")), "scientific", exact, text[match.end() :]
    if match := DECIMAL.match(text):
        value, rounding = read_decimal(match)
        return value, "scientific" if match["e"] or match["power"] else "plain", rounding, text[match.end() :]
    return None
