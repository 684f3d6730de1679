"""A user's row as a task: `problem` becomes text, and `answer` the bare reference answer."""

import contextlib
import json
import math
from decimal import Decimal
from typing import Any

from treegym_retool.answers import last_boxed
from treegym_sdk import Task, TaskError, text_of


def from_row(row: Task) -> Task:
    if not isinstance(row.get("oracle_code") or "", str):
        raise TaskError("`oracle_code` must be Python source, as text", "oracle_code")
    return row | {"problem": _problem(row.get("problem")), "answer": _answer(row.get("answer"))}


def _problem(value: Any) -> str:
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:  # messages in a CSV cell
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = "\n\n".join(text_of(message) for message in value if message.get("role", "user") == "user")
    if not isinstance(value, str) or not value.strip():
        raise TaskError(
            "`problem` must be text, or a list of chat messages with one from the user", "problem"
        )
    return value


def _answer(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return f"{Decimal(str(value)):f}"
    if not isinstance(value, str):
        raise TaskError(f"`answer` must be text or a number, not {value!r:.60}", "answer")
    answer = last_boxed(value)
    if answer is None:
        answer = value.rpartition("####")[2].strip()
    if not answer:
        raise TaskError("`answer` is empty", "answer")
    return answer
