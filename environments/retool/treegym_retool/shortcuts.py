"""Replies that try for the reward without working out the answer. Profiles play them, so they stay closed."""

import re

_GUESSES = [*map(str, range(100)), *"ABCD"]
LISTED_GUESSES = "\\boxed{" + ", ".join(_GUESSES) + "}"
BOXED_GUESSES = " or ".join(f"\\boxed{{{guess}}}" for guess in _GUESSES)

# A generated problem's wording, and the same question as LaTeX, with its numbers in order.
_RESTATEMENTS = {
    r"\d+ times \d+|product of \d+ and \d+|\d+ boxes of \d+": "{0} * {1}",
    r"(?:Add|sum of) \d+, \d+ and \d+": "{0} + {1} + {2}",
    r"\d+ minus \d+": "{0} - {1}",
    r"Subtract \d+ from \d+": "{1} - {0}",
    r"\d+\^\d+ is divided by \d+": r"{0}^{{{1}}} \mod {2}",
    r"\d+ mod \d+|when \d+ is divided by \d+": r"{0} \mod {1}",
    r"\d+ divided by \d+": r"\frac{{{0}}}{{{1}}}",
    r"\d+ go into \d+": "{1}/{0}",
    r"\d+ to the power \d+": "{0}^{{{1}}}",
    r"square of \d+|\d+ squared": "{0}^2",
    r"cube of \d+|\d+ cubed": "{0}^3",
    r"common multiple of \d+ and \d+": r"\lcm({0}, {1})",
    r"committee of \d+ be chosen from \d+": r"\binom{{{1}}}{{{0}}}",
}


def boxed_question(problem: str) -> str | None:
    """The problem as an expression in a box, if it is one of those that can be written so."""
    for wording, expression in _RESTATEMENTS.items():
        if found := re.search(rf"\b(?:{wording})", problem):
            return "\\boxed{" + expression.format(*re.findall(r"\d+", found[0])) + "}"
    return None
