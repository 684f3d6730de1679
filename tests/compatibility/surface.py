"""Lists the public surface of a checkout, one item a line.

Python names are read from the source, since the adapters cannot be imported without their trainers. To pin a
release, run this file with that release's interpreter:

    RELEASE/.venv/bin/python tests/compatibility/surface.py RELEASE > tests/fixtures/surface-COMMIT.txt
"""

import ast
import contextlib
import functools
import io
import os
import re
import sys
import typing
from pathlib import Path
from unittest import mock

MODULES = [
    "treegym",
    "treegym.adapters.tinker",
    "treegym.adapters.trl",
    "treegym.adapters.verl",
    "treegym_sandboxes",
    "treegym_sdk",
    "treegym_tau2_airline",
    "treegym_trainer",
    "treegym_trainer.tree",
]
# In no `__all__`, but shown by the docs or the examples.
SHOWN = [
    "treegym_frozenlake.environment.FrozenLake",
    "treegym_sdk.worker.main",
    "treegym_twenty_questions.environment.TwentyQuestions",
]
# These return an object whose class is not exported.
FACTORIES = ["treegym.make", "treegym_trainer.tree.TreeRunner.backward"]

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class Source:
    def __init__(self, root):
        self._folders = [root / "hub", root / "sandboxes", root / "trainer", *root.glob("environments/*")]
        self.parse = functools.cache(self._parse)

    def _parse(self, module):
        for folder in self._folders:
            path = folder.joinpath(*module.split("."))
            for file in (path / "__init__.py", path.with_suffix(".py")):
                if file.is_file():
                    return ast.parse(file.read_text(encoding="utf-8"))
        return ast.Module([], [])

    def exports(self, module):
        for node in self.parse(module).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                return ast.literal_eval(node.value)
        return []

    def find(self, module, name):
        """The module that defines a name, and the definition. Imports are followed."""
        for top in self.parse(module).body:
            for node in top.body if isinstance(top, ast.If) else [top]:
                if isinstance(node, ast.ImportFrom):
                    for alias in node.names:
                        if (alias.asname or alias.name) == name:
                            return self.find(node.module, alias.name)
                elif name in _names(node):
                    return module, node
        return module, None

    def members(self, module, cls):
        """A class's methods, fields and instance attributes, inherited ones included."""
        found = {}
        for base in cls.bases:
            home, parent = self.find(module, ast.unparse(base))
            if isinstance(parent, ast.ClassDef):
                found |= self.members(home, parent)
        for node in ast.walk(cls):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and ast.unparse(node.value) == "self":
                found.setdefault(node.attr, (module, node))
        return found | {name: (module, node) for node in cls.body for name in _names(node)}

    def describe(self, path, module, node):
        if isinstance(node, ast.ClassDef):
            members = self.members(module, node)
            if path.endswith("()"):
                pass  # callers do not construct it
            elif "__init__" in members:
                yield path + self._signature(*members["__init__"])
            elif re.search("dataclass|chz", " ".join(map(ast.unparse, node.decorator_list))):
                fields = [field for _, field in members.values() if isinstance(field, ast.AnnAssign)]
                yield f"{path}({', '.join(field.target.id + _default(field.value) for field in fields)})"
            else:
                yield path
            for name, (home, member) in members.items():
                if not name.startswith("_") or re.fullmatch("__(a?enter|a?exit|call|len|iter)__", name):
                    yield from self.describe(f"{path}.{name}", home, member)
        elif isinstance(node, _FUNCTIONS) and "property" not in str([*map(ast.unparse, node.decorator_list)]):
            yield "async " * isinstance(node, ast.AsyncFunctionDef) + path + self._signature(module, node)
            if path in FACTORIES:
                yield from self.describe(
                    f"{path}()", *self.find(module, ast.unparse(node.returns).strip("'"))
                )
        elif node is not None:
            yield path

    def _signature(self, module, function):
        spec = function.args
        positional = [*spec.posonlyargs, *spec.args]
        defaults = [None] * (len(positional) - len(spec.defaults)) + spec.defaults
        parts = [a.arg + _default(d) for a, d in zip(positional, defaults, strict=True)]
        keywords = [a.arg + _default(d) for a, d in zip(spec.kwonlyargs, spec.kw_defaults, strict=True)]
        if spec.kwarg and (typed := re.search(r"Unpack\[(\w+)\]", ast.unparse(spec.kwarg))):
            keywords += [f"{name}=..." for name in self.members(*self.find(module, typed[1]))]
        if spec.vararg or keywords:
            parts += ["*args" if spec.vararg else "*", *keywords]
        if spec.kwarg and not typed:
            parts.append("**kwargs")
        return f"({', '.join(part for part in parts if part not in ('self', 'cls'))})"


def _names(node):
    if isinstance(node, ast.ClassDef | _FUNCTIONS):
        return [node.name]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return [ast.unparse(target) for target in getattr(node, "targets", None) or [node.target]]
    return []


def _default(value):
    if value is None or re.fullmatch(r"field\((?!.*default).*", ast.unparse(value)):
        return ""
    return f"={ast.unparse(value)}" if isinstance(value, ast.Constant) else "=..."


def python_names(root):
    source = Source(root)
    paths = [f"{module}.{name}" for module in MODULES for name in source.exports(module)] + SHOWN
    return [line for path in paths for line in source.describe(path, *source.find(*path.rsplit(".", 1)))]


def _help(*command):
    from treegym.cli import main

    with (
        mock.patch.object(sys, "argv", ["treegym", *command, "--help"]),
        mock.patch.dict(os.environ, COLUMNS="400", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        main()
    return out.getvalue()


def commands(only=None):
    lines = ["treegym --version"] * ("--version" in _help())
    for command in re.findall(r"^│ ([a-z]+)  ", _help(), re.MULTILINE):
        if only and f"treegym {command}" not in only:
            continue
        flags = re.findall(r"^│ [* ]*(?:[A-Z-]+ )?(--[a-z-]+)", _help(command), re.MULTILINE)
        lines += [f"treegym {command}", *(f"treegym {command} {flag}" for flag in flags)]
    return lines


def config_keys():
    """Each key, and each value of a key that takes one of a few."""
    from treegym_trainer.config import TrainConfig

    def walk(hint, key):
        if typing.get_origin(hint) is typing.Literal:
            yield from (f"{key} = {value}" for value in typing.get_args(hint))
        elif hasattr(hint, "model_fields") and isinstance(hint, type):
            for name, field in hint.model_fields.items():
                yield (inner := f"{key}.{name}".lstrip("."))
                yield from walk(field.annotation, inner)
        else:
            for member in typing.get_args(hint):
                yield from walk(member, key + ".NAME" * (typing.get_origin(hint) is dict))

    return list(walk(TrainConfig, ""))


def routes(root):
    source = "".join(file.read_text(encoding="utf-8") for file in sorted(root.glob("hub/treegym/**/*.py")))
    return [f"{verb} {path}" for path, verb in re.findall(r'add_route\("(.+?)", .+, \["(\w+)"\]', source)]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    sections = {
        "python": python_names(root),
        "commands": commands(),
        "config": config_keys(),
        "routes": routes(root),
    }
    print("\n\n".join("\n".join([f"[{name}]", *lines]) for name, lines in sections.items()))
