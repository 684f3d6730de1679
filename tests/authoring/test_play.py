import json
import signal
import subprocess
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import COMMAND, treegym
from tests.support.envs import write_env
from treegym import UserError
from treegym.authoring.typed_replies import parse_reply
from treegym_sdk import Toolbox

SHOP = '''
from treegym_sdk import *

class Env(Environment):
    def tasks(self, split):
        return [{"id": f"{split}-{n}"} for n in range(9)]

    def reset(self, task, seed):
        self.tools = Toolbox(self.price)
        opening = [system("[bold]Shop[/bold] \\x1b[2J"), user("What do 3 cost?")]
        return Observation(opening, self.tools.schemas)

    def price(self, item: str, count: int) -> str:
        """Look a price up."""
        return f"{count} of {item} cost {count * 4}"

    async def step(self, message):
        if results := await self.tools.run(message):
            return Step(results)
        if text_of(message) == "again":
            return Step([user("From the top.")], replace_context=True)
        right = float(text_of(message) == "It is\\n12")
        return Step([user("Goodbye.")], right, terminated=True, components={"price": right})
'''


def run(code: str): ...


def book(flight: str, seats: int, extras: list[str]): ...


TOOLS = Toolbox(run, book).schemas


def test_a_person_plays_with_tools(tmp_path):
    typed = '/prise\n/tools\n/price item="red tea" count=3\nagain\nIt is\\\n12\n'
    shown = treegym("play", write_env(tmp_path, "shop", SHOP), "--task-id", "test-2", input=typed).stdout
    expected = [
        "[bold]Shop[/bold] \\x1b[2J",
        "/price item= count=  Look a price up.",
        "Did you mean 'price'",
        '"parameters"',
        "3 of red tea cost 12",
        "starts afresh",
        "From the top.",
        "Goodbye.",
        "Solved: reward 1 after 3 turns",
        "Task: test-2",
        "Components: price 1",
    ]
    assert sorted(expected, key=shown.index) == expected
    assert shown.count("What do 3 cost?") == 1
    assert "\x1b" not in shown


def test_the_split_and_seed_choose_the_task(tmp_path):
    shop = write_env(tmp_path, "shop", SHOP)
    first, second = (
        treegym("play", shop, "--split", "test", "--seed", n, input="no\n").stdout for n in (0, 1)
    )
    assert "Not solved" in first
    assert ("Task: test-6" in first, "Task: test-2" in second) == (True, True)


@pytest.mark.parametrize("way", ["/quit", "end of input", "Ctrl-C"])
def test_a_person_can_leave(tmp_path, way):
    command = [*COMMAND, "play", str(write_env(tmp_path, "shop", SHOP))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        shown = ""
        while not shown.endswith("you> "):
            shown += process.stdout.read(1) or pytest.fail(shown)
        if way == "Ctrl-C":
            # Python misses a signal that comes between writing a prompt and starting to read.
            while psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            process.wait(120)
        assert "Left before the end" in process.communicate("/quit\n" * (way == "/quit"))[0]
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        ("/run x = 'a'\nprint(x)", {"code": "x = 'a'\nprint(x)"}),
        ("/run x=1", {"code": "x=1"}),
        ("/run code=12", {"code": "12"}),
        ("/book", {}),
        ("/book flight=007 seats=2 extras='[\"tea\"]'", {"flight": "007", "seats": 2, "extras": ["tea"]}),
        ('/book {"seats": "two"}', {"seats": "two"}),
    ],
)
def test_arguments_take_their_types_from_the_schema(typed, arguments):
    assert json.loads(parse_reply(typed, TOOLS)["tool_calls"][0]["function"]["arguments"]) == arguments


def test_two_slashes_send_one():
    assert parse_reply("//run", TOOLS)["content"] == "/run"


@given(st.sampled_from(["", "/", "/run ", "/book "]), st.text(st.sampled_from("a=1 '\"\\{[/\n")))
def test_anything_typed_is_a_message_or_a_hint(start, rest):
    try:
        message = parse_reply(start + rest, TOOLS)
    except UserError:
        assert (start + rest).startswith("/")
    else:
        assert message.get("tool_calls") or (start + rest).endswith(message["content"])
