import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treegym_sdk.messages import as_assistant
from treegym_trainer.chat.history import functions_of, spelt_out
from treegym_trainer.chat.replies import DIALECTS, bare, bracketed, parse_reply, tagged

SCHEMA = {"properties": {"code": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
PIECES = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<function=run>"),
    *("</function>", "<parameter=n>", "</parameter>", "<arg_key>", '{"name": ', '"run"', ', "arguments": '),
    *("{", "}", "[", "]", '"', "NaN", "1e999", '"\\ud800"', "\n", " ", "run", "7"),
]
soup = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | soup,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
prose = st.text("ab \n{}", max_size=10).map(str.strip)


def calls_in(text, dialect=tagged):
    return [tuple(function.values()) for function in functions_of(parse_reply(text, TOOLS, dialect))]


@given(soup, st.sampled_from(DIALECTS), st.booleans())
def test_any_text_gives_a_message_that_can_be_stored(text, dialect, thinking):
    message = as_assistant(parse_reply(text, TOOLS, dialect, thinking), 0)
    json.dumps(message, ensure_ascii=False, allow_nan=False).encode()
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"].values()
        assert isinstance(json.loads(arguments), dict) if name else arguments in text


@given(prose, prose, st.lists(st.dictionaries(st.text(max_size=3), values, max_size=2), max_size=3))
def test_a_message_that_is_spelt_out_is_read_back(content, reasoning, all_arguments):
    calls = [{"function": {"name": "run", "arguments": json.dumps(each)}} for each in all_arguments]
    message = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
    parsed = parse_reply(spelt_out(message), TOOLS, tagged)
    assert (parsed["content"] or "", parsed.get("reasoning_content", "")) == (content, reasoning)
    assert functions_of(parsed) == functions_of(message)


@given(soup.filter(lambda text: "<think>" not in text))
def test_without_tools_or_reasoning_the_text_is_the_content(text):
    assert parse_reply(text, [], tagged) == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "raw",
    [
        '{"name": "run", "arguments": {"code":',
        '{"name": 3, "arguments": {}}',
        '{"name": "run", "arguments": [1]}',
        '{"name": "run", "arguments": {"n": NaN}}',
        '{"name": "run"} and more',
        '"run"',
        "print",
        "",
        pytest.param("[" * 5000, id="deep"),
    ],
)
def test_an_unreadable_call_keeps_its_text_and_spares_the_next(raw):
    text = f'<tool_call>{raw}</tool_call><tool_call>{{"name": "run"}}</tool_call>'
    assert calls_in(text) == [("", raw), ("run", {})]


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        (tagged, '<tool_call>{"name": "run", "arguments": {"code": "7\n", "n": 7}}'),
        (
            tagged,
            '<tool_call>{"name": "run", "arguments": "{\\"code\\": \\"7\\\\n\\", \\"n\\": 7}"}</tool_call>',
        ),
        (
            tagged,
            "<tool_call>\n<function=run>\n<parameter=code>\n7\n\n</parameter>\n"
            "<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            tagged,
            "<tool_call>run\n<arg_key>code</arg_key><arg_value>7\n</arg_value>"
            "<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>",
        ),
        (bare, '{"name": "run", "parameters": {"code": "7\\n", "n": 7}}'),
        (bracketed, '[TOOL_CALLS] [{"name": "run", "arguments": {"code": "7\\n", "n": 7}}]'),
        (bracketed, '[TOOL_CALLS]run[ARGS]{"code": "7\\n", "n": 7}'),
    ],
)
def test_each_way_of_writing_a_call(dialect, text):
    assert calls_in(text, dialect) == [("run", {"code": "7\n", "n": 7})]


def test_a_call_inside_reasoning_is_not_made():
    assert calls_in('<think><tool_call>{"name": "run"}</tool_call></think>No.') == []
