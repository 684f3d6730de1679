"""Whether an answer is right. The reference's kind is decided first, and the kind says how to compare.

The answer has no say in that, and is read as one value. So no reply wins for two unrelated references.
"""

import re
from typing import Literal

from treegym_retool import choices, problems, texts, units, verifier_client
from treegym_retool.notation import MAX_LENGTH, squeeze, tidy, untext
from treegym_retool.quantities import read_quantity, same_quantity
from treegym_sdk import Task

Kind = Literal["number", "expression", "choice", "text"]

_NAME = re.compile(r"(?:[A-Za-z]|\\[A-Za-z]+)(?:_\{?\w+\}?)?")
_EQUALS = re.compile(r"=|\\approx|\\sim(?:eq)?")
# What shows that the text before an equals sign is another answer or a bound, and not the working.
_NOT_WORKING = re.compile(
    r"[;<>]|[!/] ?$|,(?!\d{3})(?![^()]*\))|\b(?:or|and|not|maybe|if|ne|neq|[lg]eq?|pm)\b"
)
_CAPTION = re.compile(r"^(?:\\text\{[A-Za-z ]{3,}: ?\}|[A-Za-z ]{3,}:)")
_PREAMBLE = re.compile(r"^(\\text\{)? ?(?:(?:the )?(?:final )?answer(?: is:?|:)|about|approximately) ", re.I)


def kind_of(reference: str, problem: str) -> Kind:
    """The kind of a tidy reference."""
    if choices.reference_choice(reference, problem):
        return "choice"
    if texts.is_clock_or_numeral(reference):
        return "text"
    if read_quantity(_split_name(reference)[1]):
        return "number"
    return "text" if texts.is_text(reference) else "expression"


async def grade(task: Task, answer: str, seconds: float) -> bool | None:
    """None if the comparison ran out of time or memory."""
    reference, problem = task["answer"], task["problem"]
    if answer == reference:
        return True
    if max(len(answer), len(reference)) > MAX_LENGTH:
        return False
    reference, answer = tidy(reference), tidy(answer)
    if squeeze(answer) == squeeze(reference) != "":
        return True
    match kind_of(reference, problem):
        case "choice":
            return _same_choice(reference, answer, problem)
        case "text":
            return texts.same_text(reference, answer, problem)
        case "number":
            return _same_number(reference, answer, problem, plain_only=problems.is_generated(task))
        case "expression":
            (reference, expected), (answer, given) = split_unit(reference), split_unit(answer)
            return units.agree(expected, given) and await verifier_client.compare(reference, answer, seconds)


def split_unit(text: str) -> tuple[str, units.Unit]:
    """A tidy expression and the unit that ends it. In a list, each item may have that unit."""
    for start in re.finditer(r"(?<=[\w})\]]) ?(?=\\text\{)|(?<=[\w})\]])(?= [A-Za-z]{2})", text):
        rest = text[start.end() :]
        is_unit = rest.startswith("\\") or units.starts_with_unit(rest, letters=False)
        before = text[: start.start()]
        follows_command = re.search(r"\\(?!pi$)[a-z]+$", before)
        if is_unit and not follows_command and (unit := units.read_unit(rest)):
            return before.replace(rest, ""), unit
    return text, frozenset()


def _same_choice(reference: str, answer: str, problem: str) -> bool:
    letter, text = choices.reference_choice(reference, problem) or ("", "")
    if chosen := choices.chosen_letter(answer, problem):
        return chosen == letter
    return bool(text) and texts.same_text(text, answer, problem)


def _same_number(reference: str, answer: str, problem: str, plain_only: bool) -> bool:
    name, value = _split_name(reference)
    expected = read_quantity(value)
    assert expected
    *working, result = _EQUALS.split(_PREAMBLE.sub(r"\1", _CAPTION.sub("=", answer)))
    if any(_NOT_WORKING.search(untext(step)) for step in working) or _names_two_things(working):
        return False
    if name and working and working[0].strip() and squeeze(working[0]) != name:
        return False
    given = read_quantity(re.sub(r"^\((.*)\)$", r"\1", result.strip()), letters=True)
    if given is None:
        return texts.same_numeral(value, result, problem)
    if plain_only and (given.form != "plain" or any(re.search(r"\d", step) for step in working)):
        return False
    if expected.form in ("plain", "scientific"):
        return given.form != "division" and same_quantity(expected, given, problem)
    # A fraction may be followed by its decimal, rounded as the model likes.
    if "\\approx" in answer and working and (exact := read_quantity(working[-1].strip())):
        return (
            same_quantity(expected, exact, problem)
            and abs(given.value - exact.value) <= abs(exact.value) / 20
        )
    return same_quantity(expected, given, problem)


def _names_two_things(working: list[str]) -> bool:
    """As `x = 17 \\quad x = 18` does."""
    return any(re.search(r"\d (?:\\text\{ ?)?[A-Za-z]+\}? ?$", step) for step in working[1:])


def _split_name(reference: str) -> tuple[str, str]:
    """`x = 5` as its name and value. The name is empty if there is none."""
    name, equals, value = reference.partition("=")
    return (squeeze(name), value.strip()) if equals and _NAME.fullmatch(squeeze(name)) else ("", reference)
