"""Finds imports that an environment's `runtime` extra does not declare, also where no episode goes."""

import ast
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from treegym.envs.bundle import Bundle, build_venv

_GUARDS = ("ImportError", "ModuleNotFoundError")


def import_problems(bundle: Bundle) -> list[str]:
    """One sentence, with its fix, for each module that the environment's own package should not import."""
    providers = _providers(build_venv(bundle))
    declared = {canonicalize_name(Requirement(line).name) for line in bundle.requirements}
    own = {"treegym_sdk", *sys.stdlib_module_names, *(directory.name for directory in bundle.packages)}
    directory = bundle.packages[-1]
    problems: dict[str, str] = {}
    for path in sorted(directory.rglob("*.py")):
        file = path.relative_to(directory.parent)
        if "tests" in file.parts:
            continue
        try:
            tree = ast.parse(path.read_bytes())
        except SyntaxError as error:
            problems[str(file)] = f"{file}, line {error.lineno}, is not valid Python: {error.msg}."
            continue
        for module, line in _imports(tree):
            if module not in own and declared.isdisjoint(providers.get(module, ())):
                problems.setdefault(
                    module, f"{file}, line {line}, imports {module}{_advice(module, providers)}"
                )
    return list(problems.values())


def _advice(module: str, providers: dict[str, set[str]]) -> str:
    if module.partition("_")[0] == "treegym":
        return ", which stays on the host. Import treegym_sdk, or name another environment in `extends`."
    if module in providers:
        return (
            f", which is there only because another package needs it. Declare {min(providers[module])} too."
        )
    return ", which the runtime lacks."


def _providers(venv: Path) -> dict[str, set[str]]:
    """The distributions that supply each top-level module."""
    providers: dict[str, set[str]] = {}
    sites = [str(site) for site in venv.glob("lib/python*/site-packages")]
    for distribution in importlib.metadata.distributions(path=sites):
        name = canonicalize_name(distribution.name)
        for line in (distribution.read_text("RECORD") or "").splitlines():
            providers.setdefault(line.partition("/")[0].partition(".")[0], set()).add(name)
    return providers


def _imports(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Top-level module names, but for those that are optional or for the type checker alone."""
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0], node.lineno
    passed_over: list[ast.stmt] = []
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        passed_over = node.body
    elif isinstance(node, ast.Try):
        caught = " ".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
        passed_over = node.body if any(guard in caught for guard in _GUARDS) else []
    for child in ast.iter_child_nodes(node):
        if child not in passed_over:
            yield from _imports(child)
