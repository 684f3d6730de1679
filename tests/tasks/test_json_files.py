import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treegym import UserError
from treegym.tasks.files import read_rows
from treegym_sdk.manifest import Field

FIELDS = {"answer": Field(aliases=["reward_model.ground_truth"], required=True)}
TASKS = [
    {"id": "1", "answer": "007", "split": "train", "hints": ["a,]", {"b": 1.5}]},
    {"id": "2", "answer": "„groß“ café", "split": "test", "hints": []},
]
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)

SPELLINGS = {
    "lines": LINES,
    "byte-order mark and crlf": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "windows-1252": LINES.encode("cp1252"),
    "blank lines and comments": "# made by hand\n\n" + LINES.replace("\n", "\n  \n// next\n"),
    "key case": LINES.replace('"answer"', '" Answer"').replace('"id"', '"ID"'),
    "numeric ids": LINES.replace('"1"', "1").replace('"2"', "2.0"),
    "trailing commas": LINES.replace("]}\n", "],},\n"),
    "code fence": f"```json\n{LINES}```",
    "indented objects": "\n".join(json.dumps(task, indent=2) for task in TASKS),
    "list": json.dumps(TASKS),
    "indented list": json.dumps(TASKS, indent=2),
    "wrapped list": json.dumps({"version": 2, "tasks": TASKS}),
    "by split": json.dumps({t["split"]: [{k: v for k, v in t.items() if k != "split"}] for t in TASKS}),
}


def read(folder, content, fields=FIELDS, name="tasks.jsonl"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.data for row in read_rows(str(path), fields, {})]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_tasks(tmp_path, spelling):
    assert read(tmp_path, SPELLINGS[spelling]) == TASKS


def test_json_is_known_by_its_content(tmp_path):
    assert read(tmp_path, LINES, name="tasks.txt") == TASKS


@pytest.mark.parametrize("numeral", ["1.10", "1e3", "0.1234567890123456789012", "1e999", "9" * 5000])
def test_a_number_that_python_would_respell_stays_as_typed(tmp_path, numeral):
    text = f'{{"answer": {numeral}}}\n{{"reward_model": {{"ground_truth": {numeral}}}}}'
    assert [task["answer"] for task in read(tmp_path, text)] == [numeral, numeral]


def test_other_numbers_stay_numbers(tmp_path):
    text = '{"answer": 123456789012345678901234567890, "p": 0.5, "call": {"amount": 100.50}, "gap": NaN}'
    assert read(tmp_path, text) == [
        {"answer": 123456789012345678901234567890, "p": 0.5, "call": {"amount": 100.5}, "gap": None}
    ]


def test_one_task_that_holds_a_list_is_not_unwrapped(tmp_path):
    task = {"answer": "3", "examples": [{"answer": "1"}]}
    assert read(tmp_path, json.dumps(task)) == [task]


def test_nested_public_tasks_load_unchanged(shared_data):
    path = shared_data / "tau2_airline" / "tasks_v1.0.1.json"
    assert [row.data for row in read_rows(str(path), {}, {})] == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"answer": "a"}\n\n{"answer": b}\n', "line 3, column 12: this is not valid JSON"),
        ('{"answer": "a"}\n{"answer": "b"\n{"answer": "c"}\n', "starts on line 2"),
        ('{"answer": "a"}\n{"answer": null}\n', "line 2, column 'answer': the value is empty"),
        ('[{"answer": "a"}, {"anser": "b"}]', "line 1, item 2: there is no column 'answer'"),
        ('[{"answer": "a"}, "b"]', "a task is an object"),
        ('[{"answer": "a"},\n', "cut short"),
        ('{"answer": "a", "answer": "b"}', "given twice"),
        ('{"answer": "\\ud800"}', "column 'answer': .* surrogate"),
        ('{"answer": "a", "id": [1]}', "column 'id': it must be text or a number"),
        ('{"answer": ' + "[" * 100 + "]" * 100 + "}", "limit of 64 levels"),
        ('{"answer": ' + "[" * 100_000, "limit of 64 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


TEXT = st.text(st.sampled_from('a1 ,]}["\\\n#/é\u2028😀'))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(values=st.lists(VALUES, min_size=1, max_size=3), as_list=st.booleans(), escaped=st.booleans())
def test_what_the_json_module_writes_is_read_back(tmp_path_factory, values, as_list, escaped):
    tasks = [{"value": value} for value in values]
    text = "\n".join(json.dumps(part, ensure_ascii=escaped) for part in ([tasks] if as_list else tasks))
    assert read(tmp_path_factory.getbasetemp(), text, {}) == tasks
