import ast
import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treegym_sdk
from treegym_sdk import protocol
from treegym_sdk.protocol import Peer, ProtocolError

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
DATA = st.recursive(
    st.none() | st.integers() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


async def echo(method, params):
    return params["value"]


@given(st.lists(DATA, max_size=4), st.integers(1, 50))
def test_messages_survive_any_split_of_the_stream(values, size):
    def trickle(data, peer):
        for start in range(0, len(data), size):
            peer.feed(data[start : start + size])

    async def exchange():
        host = Peer(lambda data: trickle(data, worker), echo)
        worker = Peer(lambda data: trickle(data, host), echo)
        return await asyncio.gather(*(host.call("echo", {"value": value}) for value in values))

    assert asyncio.run(exchange()) == values


@given(st.binary(max_size=40) | DATA.map(lambda value: json.dumps(value).encode()))
def test_anything_else_is_a_protocol_error(junk):
    with pytest.raises(ProtocolError):
        Peer(print, echo).feed(junk + b"\n")


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_LINE_BYTES", 100)
    with pytest.raises(ProtocolError, match="limit"):
        Peer(print, echo).feed(b"x" * 101)


def converse(requests):
    paths = [Path(treegym_sdk.__file__).parents[1], FIXTURES / "environment"]
    with subprocess.Popen(
        [sys.executable, "-S", "-B", "-m", "treegym_sdk.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PYTHONPATH": ":".join(map(str, paths))},
        text=True,
    ) as worker:
        for request in requests:
            print(json.dumps(request), file=worker.stdin, flush=True)
            yield json.loads(worker.stdout.readline())
    assert worker.returncode == 0


def test_a_worker_still_speaks_version_1():
    exchanges = [json.loads(line) for line in (FIXTURES / "protocol.jsonl").read_text().splitlines()]
    assert list(converse(e["request"] for e in exchanges)) == [e["response"] for e in exchanges]


def test_a_newer_protocol_is_refused_by_name():
    load = {"id": 0, "method": "load", "params": {"protocol_version": 99, "entry": "x:Y", "options": {}}}
    (answer,) = converse([load])
    assert "worker protocol 99 is newer" in answer["error"]["message"]


def test_importing_the_sdk_needs_only_the_standard_library():
    for path in Path(treegym_sdk.__file__).parent.glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                assert module.partition(".")[0] in {*sys.stdlib_module_names, "treegym_sdk"}, path
