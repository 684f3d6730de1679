"""Finds the references that a right answer would not match, before any episode is spent on them."""

import re

from treegym_retool import grading, verifier_client
from treegym_retool.answers import last_boxed
from treegym_retool.notation import MAX_LENGTH, tidy, untext
from treegym_sdk import Task

_MAX_WORDS = 12
_MAX_EXPRESSIONS = 500  # each takes a process and some milliseconds, and a data set may have 100,000
_PLACEHOLDER = re.compile(r"nan|null|n/a|#n/a|tbd|todo|proof|not ?found|[-?_. ]*", re.IGNORECASE)
_readable: dict[str, bool] = {}


async def warning(task: Task, seconds: float) -> str | None:
    reference = task["answer"]
    if last_boxed(f"\\boxed{{{reference}}}") != reference:
        return "the reference has unbalanced braces, so no box can hold it. Correct it, or remove the task."
    if re.search(r"[\a\b\f]|\t(?:ext|imes|heta|an)|\right|^rac\{", reference):  # a leading \f was stripped
        return (
            "the reference holds a control character where LaTeX has a backslash, so no answer matches it. "
            "In JSON and Python, write \\\\frac for \\frac."
        )
    if len(reference) > MAX_LENGTH or len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", reference)) > _MAX_WORDS:
        return (
            "the reference is long text, such as a worked solution, which only an exact copy matches. "
            "End it in `#### ANSWER` or \\boxed{ANSWER}, or name another --column answer=COLUMN."
        )
    reference = tidy(reference)
    if _PLACEHOLDER.fullmatch(untext(reference)):
        return "the reference is a placeholder, such as N/A, and no answer. Fill it in, or remove the task."
    if grading.kind_of(reference, task["problem"]) != "expression":
        return None
    if reference not in _readable and len(_readable) < _MAX_EXPRESSIONS:
        expression, _ = grading.split_unit(reference)
        _readable[reference] = bool(await verifier_client.compare(expression, expression, seconds))
    if _readable.get(reference, True):
        return None
    return (
        "the reference cannot be read or evaluated as LaTeX, so only an exact copy matches it. "
        "Simplify it, or remove the task."
    )
