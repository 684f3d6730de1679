"""Answers that are compared as written: words, times of day, dates, and numerals in another base."""

import re

from treegym_retool.notation import is_word, squeeze, untext

_CLOCK = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d)|(?=[ap]))(:[0-5]\d)?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_NUMERAL = re.compile(
    r"\(?(-?\d[\dA-Z.]*|[A-F][\dA-F]+)\)?(?:_\{?\(?(\d+)\)?\}?|\(?base(\d+)\)?)?", re.IGNORECASE
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?([/.])\d\d?\1\d{2,4}")
_FUNCTIONS = re.compile(
    r"\b(?:sqrt|pi|inf|infinity|(?:sin|cos|tan|log|ln|exp)(?= ?[(a-z]\b|\())\b|\\[a-zA-Z]+"
)
_OPERATOR = re.compile(r"[=<>^*]|[\w)] ?\+ ?[\w(]|\\[a-zA-Z]|\b(?:sqrt|sin|cos|tan|log|ln|exp)\(")
_QUOTED = re.compile(r"""(["'])(.*)\1""")


def is_text(reference: str) -> bool:
    """Whether a tidy reference that is not a number is text, and not an expression."""
    words = untext(reference)
    if _OPERATOR.search(words):
        return False
    if _DATE.fullmatch(words) or re.fullmatch(r"[A-Z][A-Za-z]+|(?:[A-Z][a-z]?_?\{?\d*\}?){2,}", words):
        return True
    if re.fullmatch(r"\\text\{ ?[A-Za-z]{2,} ?\}", reference):
        return True
    runs = re.findall(r"[^\W\d_]+", _FUNCTIONS.sub(" ", words))
    if re.fullmatch(r"[\w ]*[\d)] ?[-/].*|\d+[a-z]{1,3}", words) and all(len(run) < 4 for run in runs):
        return False  # such as 2ab - 1
    return any(is_word(run) and run not in ("or", "and") for run in runs)


def is_clock_or_numeral(reference: str) -> bool:
    """These look like a ratio or a number, and are neither."""
    numeral = _NUMERAL.fullmatch(squeeze(reference))
    return bool(_CLOCK.fullmatch(squeeze(reference)) or (numeral and (numeral[2] or numeral[3])))


def same_text(reference: str, answer: str, problem: str) -> bool:
    expected, given = _canonical(reference), _canonical(answer)
    if first := _CLOCK.fullmatch(expected):
        return bool(second := _CLOCK.fullmatch(given)) and _same_time(first, second)  # type: ignore[arg-type]
    return expected == given or same_numeral(reference, answer, problem)


def same_numeral(reference: str, answer: str, problem: str) -> bool:
    """`341_7` is `341_{7}`. One side may leave out a base that the problem names."""
    first, second = (_NUMERAL.fullmatch(squeeze(text).lower()) for text in (reference, answer))
    if not first or not second or first[1] != second[1]:
        return False
    bases = [match[2] or match[3] for match in (first, second)]
    if all(bases) or not any(bases):
        return bases[0] is not None and bases[0] == bases[1]
    base = bases[0] or bases[1]
    name = {"2": "|binary", "8": "|octal", "16": "|hexadecimal"}.get(base, "")
    return bool(re.search(rf"(?:base[\s$-]*|\d_\{{?){base}(?!\d){name}", problem, re.IGNORECASE))


def _same_time(expected: re.Match[str], given: re.Match[str]) -> bool:
    def hour(time: re.Match[str]) -> int:
        return int(time[1]) % 12 + 12 * (time[4] == "p") if time[4] else int(time[1])

    if (expected[2] or "00", expected[3]) != (given[2] or "00", given[3]):
        return False
    if not expected[4] and int(expected[1]) <= 12:  # the reference does not say which half of the day
        return int(expected[1]) == int(given[1])
    return hour(expected) == hour(given) and (bool(given[4]) or not 0 < int(given[1]) <= 12)


def _canonical(text: str) -> str:
    words = " ".join(untext(text).split()).rstrip(".!")
    if quoted := _QUOTED.fullmatch(words):
        words = quoted[2].rstrip(".")
    words = re.sub(r"^(?:the answer is |the |an? (?=[a-z]{3}))", "", words.casefold())
    words = re.sub(r",? (?:and|&) ", ",", words)
    words = re.sub(r"(?<=[a-z])(?:-(?=[a-z])|_\{?(\d+)\}?)", r"\1", words)
    return squeeze(words)
