"""What a user is told about a task file before any episode."""

import asyncio
import re

import pytest

import treegym
from treegym.envs import registry
from treegym.tasks.files import read_rows
from treegym.tasks.splits import OwnTasks, parse_rows
from treegym_sdk.manifest import Field

FIELDS = {"problem": Field(required=True), "category": Field()}


def refusal(source):
    with pytest.raises(treegym.UserError) as caught:
        read_rows(source if isinstance(source, list) else str(source), FIELDS, {})
    return str(caught.value)


def test_one_run_names_the_rows_that_the_reader_or_the_environment_refuses(tmp_path):
    path = tmp_path / "maps.csv"
    path.write_text(
        "id,desc,split\na,SG,test\nb,SX,test\nc,SG,test,extra\na,SFG,test\ne,SG,\nf,FG,test\ng,GS,test\n"
    )
    with pytest.raises(treegym.UserError, match="5 tasks cannot be used") as caught:
        treegym.make("frozenlake", runtime="inline", tasks=path).close()
    assert re.findall(r"^  \S+, line (\d)", str(caught.value), re.MULTILINE) == list("34567")


def test_json_lines_are_read_past_a_broken_one(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text(
        '{"problem": "a"}\n{"problem": a}\n{"problem": ""}\n7\n{"problem": "b"}\n{"other": 1}\n{"prob'
    )
    assert re.findall(r"^  \S+, line (\d)", refusal(path), re.MULTILINE) == list("23467")


def test_empty_values_in_parquet_are_all_named(tmp_path):
    import pyarrow.parquet

    records = [{"problem": "" if n in (117, 263, 431) else "?"} for n in range(1, 501)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "sums.parquet")
    assert re.findall(r"row (\d+)", refusal(tmp_path / "sums.parquet")) == ["117", "263", "431"]


def test_many_bad_rows_are_named_briefly_and_a_missing_column_once(tmp_path):
    path = tmp_path / "tasks.csv"
    path.write_text("problem,n\n" + "a,1\n,2\n" * 100)
    message = refusal(path)
    assert re.findall(r"line (\d+)", message) == [str(n) for n in range(3, 202, 2)]
    assert message.count("\n") == 21
    assert "\n" not in refusal([{"text": "a"}] * 5000)
    assert "At least 1,000" in refusal([{"problem": "a"}, {"problem": ""}] * 5000)


@pytest.mark.parametrize(
    ("task", "warned"),
    [
        (
            {"problem": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            True,
        ),
        ({"problem": "<image> Find x."}, True),
        ({"problem": "Find x. ![a triangle](figure.png)"}, True),
        ({"problem": "Find x.", "Image Path": "figures/1.JPG"}, True),
        ({"problem": "Find x.", "images": [{"bytes": "AAAA", "path": None}]}, True),
        ({"problem": "Save the plot as out.png", "image": "python:3.12", "images": []}, False),
    ],
)
def test_images_are_not_dropped_without_a_word(task, warned, caplog):
    async def own_tasks(method, params):
        return [task]

    asyncio.run(parse_rows(read_rows([{"problem": "a"}, task], FIELDS, {}), None))
    asyncio.run(OwnTasks("shapes", ["train"], own_tasks).of("train"))
    places = [message.partition(": the task has an image")[0] for message in caplog.messages]
    assert places == ["task 2 of the list", "shapes, task train-0"] * warned


def test_a_misspelt_optional_column_is_named(caplog):
    read_rows([{"problem": "a", "Catagory": "b", "source": "c"}], FIELDS, {})
    read_rows([{"problem": "a", "Catagory": "b"}], FIELDS, {"category": "Catagory"})
    [message] = caplog.messages
    assert "'Catagory' is not read as 'category'" in message


@pytest.mark.parametrize("name", ["frozenlake", "retool", "tau2-airline", "tau2-library", "twenty-questions"])
def test_every_environments_fields_are_found_in_any_case_and_spacing(name):
    fields = registry.find(name).manifest.fields
    [row] = read_rows([{f" {field.replace('_', ' ').title()} ": "1" for field in fields}], fields, {})
    assert row.data == dict.fromkeys(fields, "1")
