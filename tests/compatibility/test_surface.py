"""What a release made public is still there. Additions pass; a removal or a rename fails."""

import ast
import functools
import importlib
import re
import subprocess
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.compatibility import surface
from tests.support.cli import COMMAND

ROOT = Path(__file__).parents[2]
_TEXT = (ROOT / "tests" / "fixtures" / "surface-95d065e.txt").read_text(encoding="utf-8")
RELEASED = {lines[0].strip("[]"): lines[1:] for lines in map(str.splitlines, _TEXT.split("\n\n"))}


def name_of(line):
    return re.fullmatch(r"(?:async )?((?:\w|\.|\(\)\.)+)(\(.*\))?", line)[1]


def parameters(line):
    """The positional names in order, every name's default, and whether *args and **kwargs are taken."""
    spec = ast.parse(f"def f{line.partition(name_of(line))[2]}: ...").body[0].args
    values = [None] * (len(spec.args) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    defaults = {a.arg: v and ast.unparse(v) for a, v in zip(spec.args + spec.kwonlyargs, values, strict=True)}
    return [a.arg for a in spec.args], defaults, bool(spec.vararg), bool(spec.kwarg)


def still_works(old, new):
    """Whether every call that `old` allows means the same under `new`."""
    if new is None or old.startswith("async ") != new.startswith("async "):
        return False
    if not old.endswith(")") or not new.endswith(")"):
        return not old.endswith(")")
    (order, defaults, args, kwargs), (new_order, new_defaults, new_args, new_kwargs) = map(
        parameters, (old, new)
    )
    return (
        new_order[: len(order)] == order
        and (not args or (new_args and new_order == order))
        and new_kwargs >= kwargs
        and all(name in new_defaults for name in defaults)
        and all(name in defaults and not defaults[name] for name, value in new_defaults.items() if not value)
        and all(value in (None, "...", new_defaults[name]) for name, value in defaults.items())
    )


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("f(a, b=1, *, c=None)", True),
        ("f(a=0, b=1, d=2, *, c=None, e=3)", True),
        ("f(a, b=1, c=None)", True),
        ("f(z, b=1, *, c=None)", False),
        ("f(a, *, b=1, c=None)", False),
        ("f(a, b=2, *, c=None)", False),
        ("f(a, b=1, *, c)", False),
        ("f(a, b=1, *, c=None, d)", False),
        ("f(a, b=1)", False),
        ("async f(a, b=1, *, c=None)", False),
        ("f", False),
        (None, False),
    ],
)
def test_the_comparison_of_signatures(new, works):
    assert still_works("f(a, b=1, *, c=None)", new) == works


def test_names_and_signatures():
    today = {name_of(line): line for line in surface.python_names(ROOT)}
    found = {old: today.get(name_of(old)) for old in RELEASED["python"]}
    assert {old: new for old, new in found.items() if not still_works(old, new)} == {}


@pytest.mark.parametrize("module", ["treegym", "treegym_sandboxes", "treegym_sdk", "treegym_trainer"])
def test_names_that_are_imported_late_resolve(module):
    importlib.import_module("treegym_trainer.tree")
    paths = {name_of(line) for line in RELEASED["python"] if ".adapters." not in line}
    exported = [path for path in paths if path.rpartition(".")[0] in (module, f"{module}.tree")]
    assert exported
    for path in exported:
        assert functools.reduce(getattr, path.split(".")[1:], importlib.import_module(module)) is not None


def test_commands_and_flags():
    assert set(RELEASED["commands"]) - set(surface.commands(RELEASED["commands"])) == set()


def test_config_keys():
    assert set(RELEASED["config"]) - set(surface.config_keys()) == set()


def test_routes(tmp_path):
    """With no key, a route that exists answers 401, and any other 404 or 405."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as unused:
        model = ["--model", "m", "--base-url", f"http://127.0.0.1:{unused.server_port}/v1"]
        command = [*COMMAND, "serve", *model, "--port", "0", "--out", tmp_path / "out"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            try:
                address = next(m[0] for line in server.stdout if (m := re.search(r"http://[\d.:]+", line)))
                statuses = {route: status(address, route) for route in [*RELEASED["routes"], "GET /v1/none"]}
            finally:
                server.terminate()
    assert statuses == dict.fromkeys(RELEASED["routes"], 401) | {"GET /v1/none": 404}


def status(address, route):
    verb, path = route.format(id="0").split()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        opener.open(urllib.request.Request(address + path, method=verb), timeout=30)
    with refusal.value:
        return refusal.value.code
