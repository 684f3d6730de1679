"""Finds the advantage or loss that a config gives: a built-in name, `file.py:function`, or a function."""

import runpy
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from treegym.errors import UserError, unknown

Function = Callable[..., Any]


def check_function(kind: str, choice: str | Function, built_in: Collection[str]) -> None:
    """What can be told without running the user's file, which may import torch."""
    if not isinstance(choice, str) or choice in built_in:
        return
    path, colon, _ = choice.rpartition(":")
    if not colon:
        raise UserError(f"{unknown(kind, choice, built_in)} Your own is written file.py:function.")
    if not Path(path).is_file():
        raise UserError(
            f"The {kind} {choice!r} names the file {path}, which does not exist. Correct the path."
        )


def find_function(kind: str, choice: str | Function, built_in: Mapping[str, Function]) -> Function:
    check_function(kind, choice, built_in)
    if not isinstance(choice, str):
        return choice
    if choice in built_in:
        return built_in[choice]
    path, _, name = choice.rpartition(":")
    functions = {key: value for key, value in runpy.run_path(path).items() if callable(value)}
    if name not in functions:
        raise unknown("function", name, functions, f"in {path}")
    return functions[name]
