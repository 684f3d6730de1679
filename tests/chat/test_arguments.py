"""Arguments that are written between tags get their types from the tool's schema."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treegym_trainer.chat.arguments import read_argument
from treegym_trainer.chat.history import functions_of
from treegym_trainer.chat.replies import parse_reply, tagged

DEFS = {
    "Zip": {"type": "string"},
    "Alias": {"$ref": "#/$defs/Zip"},
    "a/b": {"$anchor": "slash", "enum": ["7"]},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]},
}
STRINGS = [
    {"type": "string"},
    {"type": "STRING"},
    {"type": ["string", "null"]},
    {"type": "string", "nullable": True},
    *({union: [{"type": "null"}, {"anyOf": [{"type": "string"}]}]} for union in ("anyOf", "oneOf")),
    {"allOf": [{"description": "A code"}, {"$ref": "#/$defs/Zip"}]},
    {"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]},
    {"enum": ["7", "8"]},
    {"enum": ["7", 8]},
    {"enum": ["8"]},
    {"const": "7"},
    *({"$ref": f"#{path}"} for path in ("/$defs/Alias", "/$defs/a~1b", "/$defs/Loop", "slash")),
    {"$ref": "#/definitions/Own", "definitions": {"Own": {"type": "string"}}},
    {"pattern": "^[0-9]+$"},
]


def read(text, parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    return functions_of(parse_reply(call, tools, tagged))[0]["arguments"]["x"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((schema, "7", "7") for schema in STRINGS),
        *(({"type": "string"}, text, text) for text in ("None", "true", '"a"', "1.50", " [1] ")),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": "integer", "maximum": 5}, "7.0", 7),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "boolean"}, "0", False),
        ({"enum": [7, "8"]}, "7", 7),
        ({"enum": ["none", None]}, "none", "none"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"const": True}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({}, "[1]", [1]),
        ({"$ref": "#/$defs/Missing"}, "7", 7),
        (True, "007", "007"),
    ],
    ids=json.dumps,
)
def test_each_way_that_a_schema_gives_a_type(schema, text, value):
    assert repr(read(text, {"properties": {"x": schema}, "$defs": DEFS})) == repr(value)


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/All", "$defs": {"All": {"properties": {"x": {"type": "string"}}}}},
        {"allOf": [{"properties": {"y": {"type": "integer"}}}, {"properties": {"x": {"const": "7"}}}]},
        {"oneOf": [{"properties": {"y": {"type": "integer"}}}, {"properties": {"x": {"type": "string"}}}]},
        {"additionalProperties": {"type": "string"}},
        {"patternProperties": {"^x": {"type": "string"}}},
    ],
)
def test_each_way_that_a_schema_names_a_parameter(parameters):
    assert read("7", parameters) == "7"


_KEYS = ["type", "enum", "const", "$ref", "$defs", "anyOf", "allOf", "properties", "patternProperties", "x"]
_JUNK = st.recursive(
    st.sampled_from([None, True, 1, "string", "integer", "#", "#/properties/x", "#a", "("]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=3),
    max_leaves=6,
)


@given(st.text("07.e-[]{}'\"N", max_size=6), _JUNK)
def test_a_malformed_schema_still_gives_a_value(text, schema):
    for parameters in (schema, {"properties": {"x": schema}}):
        json.dumps(read_argument(text, "x", parameters), allow_nan=False)
