"""Finds a user's function: a workflow, advantage or loss, written FILE.py:FUNCTION or MODULE:FUNCTION."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from treegym.errors import UserError, unknown

Function = Callable[..., Any]


def check_function(kind: str, choice: str | Function, built_in: Collection[str] = ()) -> None:
    """Check what can be told without running the user's file, which may be slow to import."""
    if not isinstance(choice, str) or choice in built_in:
        return
    source, _, name = choice.rpartition(":")
    if not source or not name.isidentifier():
        problem = unknown(kind, choice, built_in) if built_in else f"Cannot read the {kind} {choice!r}."
        raise UserError(f"{problem} Write your own as FILE.py:FUNCTION.")
    package = source.partition(".")[0]
    is_module = not source.endswith(".py") and package.isidentifier() and importlib.util.find_spec(package)
    if not (is_module or Path(source).is_file()):
        raise UserError(f"There is no {kind} file: {source} does not exist. Check the path.")


def find_function(kind: str, choice: str | Function, built_in: Mapping[str, Function] = {}) -> Function:
    """`choice` is a function, a key of `built_in`, or a reference. `kind` names it in errors."""
    check_function(kind, choice, built_in)
    if not isinstance(choice, str):
        return choice
    if choice in built_in:
        return built_in[choice]
    source, _, name = choice.rpartition(":")
    path = Path(source).resolve()
    try:
        module = _import_file(path) if path.is_file() else importlib.import_module(source)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join([f", line {frame.lineno}" for frame in frames if frame.filename == str(path)][-1:])
        raise UserError(
            f"Cannot import the {kind} {source}{where}: {type(error).__name__}: {error}"
        ) from error
    if not callable(getattr(module, name, None)):
        raise unknown("function", name, dict(inspect.getmembers(module, inspect.isfunction)), f"in {source}")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    """A file is run once, and again after each edit."""
    code = path.read_bytes()
    name = f"_treegym_user_{hashlib.sha256(bytes(path) + code).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the files beside it
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(code, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
