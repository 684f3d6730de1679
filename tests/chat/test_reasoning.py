"""Reasoning is told from the answer by the model's own markers, and transformers' parser goes first."""

import copy

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.support.chats import END, Dialogue, chat_for, extends, official, rendered, text
from tests.support.training import toy_model
from treegym.models.base import Reply
from treegym_sdk.messages import assistant, user
from treegym_trainer.chat.history import functions_of
from treegym_trainer.chat.template import Chat

MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")]
NINE = assistant("Nine.") | {"reasoning_content": "maybe five"}


def template(shown="", opening=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + shown
        + "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("when", ["m.reasoning_content", "m.role == 'assistant'"])
@pytest.mark.parametrize(("start", "end"), [*MARKERS, ("<|BEGIN|>", "<|REPLY|>")])
def test_markers_are_read_from_the_template(start, end, when, opens):
    shown = "{% if " + when + " %}" + start + "{{ m.reasoning_content }}" + end + "{% endif %}"
    dialogue = Dialogue(chat_for(template(shown, start * opens)), user("Pick a number."))
    own = start * (not opens)
    first = dialogue.says(f"{own}maybe five{end}Nine.", END, then=[user("Sure?")])
    assert first.message == NINE
    cut = dialogue.says(f"{own}still thinking")
    assert cut.message["content"] == ""
    assert text(cut.trace.prompt) == official(dialogue.messages[:-1]) and extends(cut, first)


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("mistral_medium_3_5", ("[THINK]", "[/THINK]")),
        ("gemma4", ("<|channel>thought", "<channel|>")),
        (
            "gptoss",
            ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ),
        *((name, MARKERS[0]) for name in ("qwen3_5_nothink", "glm4_7", "deepseek_r1_distill", "llama3_1")),
    ],
)
def test_the_markers_of_real_templates(name, markers):
    assert chat_for(name).markers == markers


def test_markers_are_read_from_the_tokenizer(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(toy_model(tmp_path))
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in ("<seed:think>", "</seed:think>")], True)
    chat = Chat(tokenizer, 999)
    assert chat.parse("<seed:think>maybe five</seed:think>Nine.", [], "") == NINE
    assert chat.parse("<think>maybe five</think>Nine.", [], "") == NINE
    history = chat.codec.encode(rendered(chat, [user("Q"), NINE, user("Q")], []))
    assert tokenizer.convert_tokens_to_ids("</seed:think>") in history

    tokenizer.response_template = {"fields": {"thinking": {"open": "<|a>\n", "close_pattern": r"<a\|>\s*"}}}
    assert Chat(tokenizer, 999).parse("<|a>\nmaybe five<a|> Nine.", [], "") == NINE


@pytest.mark.parametrize(("start", "end"), MARKERS)
def test_a_reply_from_elsewhere_is_split_at_the_common_markers(start, end):
    for opening in (start, ""):
        assert Reply.of(f"{opening}maybe five{end} Nine.", 0).message == NINE


SCHEMA = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": END, "content": "text"},
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@pytest.mark.parametrize("lossy", [False, True])
def test_the_tokenizers_parser_goes_first_unless_it_alters_strings(monkeypatch, lossy):
    schema = copy.deepcopy(SCHEMA)
    if lossy:
        parser = {"name": "json", "args": {"allow_non_json": True}}
        schema["fields"]["tool_calls"]["content_args"]["value_parser"] = parser
    chat = chat_for("qwen3_5_think", schema=schema)
    used, parse = [], chat.tokenizer.parse_response
    monkeypatch.setattr(chat.tokenizer, "parse_response", lambda *a, **k: used.append(1) or parse(*a, **k))
    properties = {"price": {"const": "1.50"}, "count": {"$ref": "#/$defs/Count"}}
    parameters = {"properties": properties, "$defs": {"Count": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "buy", "parameters": parameters}}]
    reply = Dialogue(chat, user("Hi"), tools=tools).says(
        "a plan\n</think>\n\n<tool_call>\n<function=buy>\n<parameter=price>\n1.50\n</parameter>\n"
        "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        END,
    )
    assert functions_of(reply.message) == [{"name": "buy", "arguments": {"price": "1.50", "count": 2}}]
    assert (reply.message["reasoning_content"], bool(used)) == ("a plan", not lossy)
