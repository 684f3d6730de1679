import asyncio
import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treegym_sdk import Toolbox, ToolError, tool_call
from treegym_sdk.messages import as_assistant


def book(city: str, nights: int, price: float = 1, room: Literal["single", "double"] | None = None) -> dict:
    """Book a hotel.

    Args:
        city: Where to stay.
    """
    if nights < 1:
        raise ToolError("stay at least one night.")
    return {"city": city, "total": nights * price}


async def total(numbers: list[int]) -> int:
    return sum(numbers)


def results(message):
    return [m["content"] for m in asyncio.run(Toolbox(book, total).run(as_assistant(message, 0)))]


def test_a_schema_comes_from_the_signature_and_docstring():
    schema = Toolbox(book).schemas[0]["function"]
    assert schema["description"] == "Book a hotel."
    assert schema["parameters"]["required"] == ["city", "nights"]
    assert schema["parameters"]["properties"]["city"] == {"type": "string", "description": "Where to stay."}
    assert schema["parameters"]["properties"]["room"]["anyOf"][0]["enum"] == ["single", "double"]


def test_parallel_calls_are_answered_in_order():
    calls = [tool_call("total", numbers=[1, 2]), tool_call("book", city="Köln", nights=2, price=3)]
    message = {"tool_calls": [call["tool_calls"][0] for call in calls]}
    assert results(message) == ["3", '{"city": "Köln", "total": 6}']


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("boook", "{}", "no tool named 'boook'"),
        ("", "<junk>", "could not be read"),
        ("book", "{", "not valid JSON"),
        ("book", "[" * 100_000, "not valid JSON"),
        ("book", "[]", "JSON object"),
        ("book", '{"city": "x"}', "missing argument: nights"),
        ("book", '{"city": "x", "nights": true}', "'nights' must match"),
        ("book", '{"city": "x", "nights": 1, "room": "suite"}', "'room' must match"),
        ("book", '{"city": "x", "nights": 1, "pool": 1}', "unknown argument 'pool'"),
        ("book", '{"city": "x", "nights": 0}', "at least one night"),
        ("total", '{"numbers": [1, "2"]}', "'numbers' must match"),
    ],
    ids=range(11),
)
def test_a_wrong_call_becomes_an_observation(name, arguments, complaint):
    (content,) = results({"tool_calls": [{"function": {"name": name, "arguments": arguments}}]})
    assert content.startswith("Error:") and complaint in content


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=4)


@given(st.text() | st.dictionaries(st.sampled_from(["city", "nights", "room", "x"]), VALUES).map(json.dumps))
def test_no_arguments_raise(arguments):
    assert len(results({"tool_calls": [{"function": {"name": "book", "arguments": arguments}}]})) == 1


def test_the_values_of_a_dictionary_are_checked():
    def buy(items: dict[str, int]) -> int:
        return sum(items.values())

    calls = [as_assistant(tool_call("buy", items={"tea": count}), 0) for count in (2, "two")]
    right, wrong = (asyncio.run(Toolbox(buy).run(call))[0]["content"] for call in calls)
    assert right == "2" and "must match" in wrong


def test_a_parameter_needs_a_type():
    def untyped(x):
        pass

    with pytest.raises(TypeError, match="'x' a type annotation"):
        Toolbox(untyped)
