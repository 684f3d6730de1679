"""Compares expressions, lists, intervals, matrices and equations. Only `verifier.py` runs this.

math-verify's LaTeX parser reads them. Its comparison is not used: that takes any two tiny values as equal.
Here values agree to 50 significant digits at any size, and formulas agree at several values of each variable.
"""

import random
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from treegym_retool.quantities import DECIMAL, read_decimal

_DIGITS = 60
_TOLERANCE = sympy.Rational(1, 10**50)
_SCALES = (0.3, 1.3, 4, 150, -0.6, -3, -120)  # of the values that variables take
_NORMALIZATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none", equations=False
)
# The parser would drop or misread these: primes, dots, ratios, bases, numbers side by side, derivatives.
_MISREAD = re.compile(
    r"""['":]|\\[lc]?dots|\.\.\.|(?<![\w{])\d+_|(?<![\d^_])(?<![\^_]\{)\d+ \d"""
    r"|\\(?:variable|approx|partial)|\\frac\{(?:d|\\text\{d\})[^{}]*\}\{(?:d|\\text\{d\})"
)
_CALCULUS = re.compile(r"\\(?:int|sum|prod|lim)(?![a-z])")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^\\text\{([^{}]*)\}$", r"\1"),
        (r"(?<![\\a-zA-Z])(pi|sqrt|sin|cos|tan|log|ln|exp)(?![a-zA-Z])", r"\\\1"),
        (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\^ ?(-\d+)", r"^{\1}"),
        (r"(\d\.\d+)e(?=[-+]?\d)|(\d)e(?=\d|[-+]\d\d)", r"\1\2E"),  # 2e-1 may hold Euler's number
        (r"(?<![\d^_.])(?<![\^_]\{)(\d+) ?\(", r"\1 \\cdot ("),  # or 2(3) would be a mixed number
        (r"(?<![\d.,])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\varnothing", r"\\emptyset"),
        (
            r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{?\d\}?)?) ?(?:([\d.]+)°|[({]([\d.]+)°[)}])",
            r"\1(\2\3\\pi/180)",
        ),
        ("°", ""),
        (r"\\mathbb\{R\}", r"(-\\infty, \\infty)"),
        (r"^[fgh]\(x\) ?=", "y ="),
        ("%", r"\\%"),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
    ]
]


def equal(reference: str, answer: str) -> bool:
    """Whether two tidy expressions are equal. What cannot be parsed or evaluated equals nothing."""
    if _CALCULUS.search(answer) and not _CALCULUS.search(reference):
        return False  # the question itself, left for sympy to work out
    try:
        expected = _parse(reference)
        answer, approximately, decimal = answer.partition("\\approx")
        if approximately:
            given, rounded = _parse(answer), _parse(decimal)
            if given.is_Symbol:
                answer = decimal
            elif abs(_exact(_value(given) / rounded) - 1) > 0.05:
                return False
        return _Comparison(reference, answer).same(expected, _parse(answer))
    except MemoryError:
        raise
    except Exception:  # the parser raises the base class
        return False


def _parse(text: str) -> Any:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text.strip())
    if _MISREAD.search(text):
        raise ValueError("the parser would misread this")
    return latex2sympy(
        normalize_latex(text, _NORMALIZATION),
        is_real=True,
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


class _Comparison:
    def __init__(self, reference: str, answer: str) -> None:
        self._roundings = [_roundings(reference), _roundings(answer)]

    def same(self, a: Any, b: Any) -> bool:
        """Whether `b`, from the answer, equals `a`, from the reference."""
        a, b = _without_working(a), _without_working(b)
        if isinstance(a, sympy.Eq) and isinstance(b, sympy.Eq):
            if a.lhs == b.lhs and self.same(a.rhs, b.rhs):
                return True
        elif isinstance(a, sympy.Eq):
            return _is_name(a.lhs) and self.same(a.rhs, b)
        elif isinstance(b, sympy.Eq):
            if not isinstance(a, Relational | sympy.And):
                return (_is_name(b.lhs) or self.same(a, b.lhs)) and self.same(a, b.rhs)
            b = b.rhs  # x \in (1, 2)
        if isinstance(a, Relational) and isinstance(b, Relational):
            return _same_relation(a, b)
        if isinstance(a, sympy.And) and isinstance(b, sympy.And):
            return self._same_in_any_order(a.args, b.args)
        if getattr(a, "is_Matrix", False) or getattr(b, "is_Matrix", False):
            return self._same_matrix(a, b)
        if isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr):
            return self._same_value(_exact(a), _exact(b))
        return self._same_collection(_as_set(a), _as_set(b))

    def _same_collection(self, a: Any, b: Any) -> bool:
        if isinstance(a, sympy.Interval) and isinstance(b, sympy.Interval):
            return a.args[2:] == b.args[2:] and self._same_in_order(a.args[:2], b.args[:2])
        if isinstance(a, sympy.Union) and isinstance(b, sympy.Union):
            return self._same_in_any_order(a.args, b.args)
        first, second = _items(a), _items(b)
        if first is None or second is None:
            return a == b
        in_order = any(isinstance(side, sympy.Tuple | sympy.Interval) for side in (a, b))
        return (self._same_in_order if in_order else self._same_in_any_order)(first, second)

    def _same_matrix(self, a: Any, b: Any) -> bool:
        a, b = (
            side.doit() if getattr(side, "is_Matrix", False) else sympy.Matrix(_items(side))
            for side in (a, b)
        )
        return a.shape == b.shape and self._same_in_order(list(a.as_mutable()), list(b.as_mutable()))

    def _same_in_order(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        return len(first) == len(second) and all(map(self.same, first, second))

    def _same_in_any_order(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        left = list(second)
        if len(first) != len(left):
            return False
        for item in first:
            index = next((index for index, other in enumerate(left) if self.same(item, other)), None)
            if index is None:
                return False
            del left[index]
        return True

    def _same_value(self, a: Any, b: Any) -> bool:
        if a.has(sympy.nan, sympy.zoo):
            return False
        if a == b:
            return True
        decimals = [known.get(abs(side)) for known, side in zip(self._roundings, (a, b), strict=True)]
        if decimals.count(None) == 1 and a.is_number and b.is_number:
            rounding, exact = (decimals[1], a) if decimals[0] is None else (decimals[0], b)
            if not exact.is_Integer and abs((a - b).evalf(_DIGITS)) <= rounding:
                return True
        return not (a - b).is_Rational and all(_close(*pair) for pair in _samples(a, b))


def _same_relation(a: Any, b: Any) -> bool:
    """Whether one is a multiple of the other, by a factor that keeps an inequality's direction."""
    a, b = (side.reversed if side.rel_op in (">", ">=") else side for side in (a, b))
    if a.rel_op != b.rel_op:
        return False
    ratios = [x / y for x, y in _samples(_exact(a.lhs - a.rhs), _exact(b.lhs - b.rhs))]
    if len(ratios) < 2 or ratios[0] == 0 or (a.rel_op in ("<", "<=") and ratios[0] < 0):
        return False
    return all(_close(ratios[0], ratio) for ratio in ratios)


def _samples(a: Any, b: Any) -> list[tuple[Any, Any]]:
    """Both values at a few fixed points: where both are real, if there are such points."""
    variables = sorted(a.free_symbols | b.free_symbols, key=str)
    rng = random.Random(0)
    pairs = []
    for scale in _SCALES if variables else (1,):
        point = {
            name: sympy.Float(
                scale * rng.uniform(0.5, 1.5) * (-1 if scale < 0 and index % 2 else 1), 2 * _DIGITS
            )
            for index, name in enumerate(variables)
        }
        pairs.append((a.xreplace(point).evalf(_DIGITS), b.xreplace(point).evalf(_DIGITS)))
    real = [pair for pair in pairs if all(value.is_real for value in pair)]
    return real if len(real) > 1 else pairs


def _close(expected: Any, given: Any) -> bool:
    return bool(
        expected.is_finite and given.is_finite and abs(expected - given) <= _TOLERANCE * abs(expected)
    )


def _exact(value: Any) -> Any:
    """The evaluated expression, with decimals as fractions, `i` imaginary, and `f(x)` as a variable."""
    changes = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    changes |= {call: sympy.Symbol(str(call), real=True) for call in value.atoms(AppliedUndef)}
    for symbol in value.atoms(sympy.Symbol):
        if re.fullmatch("d[a-zA-Z]", symbol.name):  # the parser takes the product `da` for a differential
            changes[symbol] = sympy.Mul(*sympy.symbols(list(symbol.name), real=True))
    changes[sympy.Symbol("i", real=True)] = sympy.I
    return value.xreplace(changes).doit()


def _roundings(text: str) -> dict[Any, Any]:
    """Each decimal in the text, and how far from it an exact value may be."""
    numbers = (read_decimal(match) for match in DECIMAL.finditer(text) if "." in match[0])
    return {sympy.Rational(value): sympy.Rational(rounding) for value, rounding in numbers}


def _without_working(value: Any) -> Any:
    """`x = 2/4 = 1/2` as `x = 1/2`."""
    steps = _written_order(value) if isinstance(value, sympy.And) else []
    if steps and all(isinstance(step, sympy.Eq) for step in steps):
        return sympy.Eq(steps[0].lhs, steps[-1].rhs, evaluate=False)
    return value


def _value(value: Any) -> Any:
    value = _without_working(value)
    return value.rhs if isinstance(value, sympy.Eq) else value


def _is_name(value: Any) -> bool:
    parts: Iterable[Any] = value if isinstance(value, sympy.Tuple) else [value]
    return all(isinstance(part, sympy.Symbol | AppliedUndef) for part in parts)


def _as_set(value: Any) -> Any:
    """Inequalities in one variable as the set that they describe, and a union in its simplest form."""
    if isinstance(value, sympy.FiniteSet) and all(_is_inequality(item) for item in value.args):
        return sympy.Union(*map(_as_set, value.args)) if len(value.free_symbols) == 1 else value
    if _is_inequality(value) and len(value.free_symbols) == 1:
        return _exact(value).as_set()
    return _exact(value) if isinstance(value, sympy.Union | sympy.Complement | sympy.Intersection) else value


def _is_inequality(value: Any) -> bool:
    return isinstance(value, Relational | sympy.And) and not value.has(sympy.Eq)


def _items(value: Any) -> Sequence[Any] | None:
    """What a list holds. The parser cannot tell the pair (1, 2) from an open interval."""
    if isinstance(value, sympy.Interval):
        return value.args[:2] if value.left_open and value.right_open else None
    if isinstance(value, sympy.FiniteSet | sympy.Tuple):
        return _written_order(value)
    return [value] if isinstance(value, sympy.Expr) else None


def _written_order(value: Any) -> Sequence[Any]:
    return getattr(value, "_unsorted_args", value.args)
