import datetime
import gzip

import numpy as np
import pytest

from treegym import UserError
from treegym.tasks.files import parquet, read_rows, sources, text_files
from treegym_sdk.manifest import Field

FIELDS = {
    "problem": Field(aliases=["question", "prompt"], required=True),
    "answer": Field(aliases=["reward_model.ground_truth"]),
}


def data(source, fields=FIELDS, **columns):
    return [row.data for row in read_rows(source, fields, columns)]


def test_a_chosen_column_wins_over_names_and_aliases():
    task = {"problem": "old", "My Text": "new", "question": "other", "meta": {"key": 7}}
    assert data([task], problem="my_text", id="meta.key") == [
        {"problem": "new", "id": "7", "question": "other", "meta": {"key": 7}}
    ]


def test_two_columns_can_change_places():
    swapped = data([{"problem": "4", "answer": "2+2"}], problem="answer", answer="problem")
    assert swapped == [{"problem": "2+2", "answer": "4"}]


def test_a_column_can_be_ignored():
    assert data([{"id": 1, "problem": "a"}, {"id": 1, "problem": "b"}], id="") == [
        {"problem": p} for p in "ab"
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"problme": "question"}, "Unknown task field 'problme'.*Did you mean 'problem'"),
        ({"problem": "qestion"}, "Unknown column 'qestion'.*Did you mean 'question'"),
        ({"answer": "gols"}, "Unknown column 'gols'.*Did you mean 'gold'"),
    ],
)
def test_a_misspelt_mapping_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        data([{"question": "2+2", "gold": "4"}], **columns)


@pytest.mark.parametrize(
    "given",
    [
        {"tags": {"level": "hard", "algebra": "yes"}},
        {"tags": '{"level": "hard", "algebra": "yes"}'},
        {"Tags": "level=hard; algebra"},
        {"tags": ["level=hard", "algebra"]},
        {"tags.level": "hard", "tags.other": "", "tags": "algebra"},
    ],
)
def test_tags_arrive_as_a_dictionary(given):
    assert data([given], {}) == [{"tags": {"level": "hard", "algebra": "yes"}}]


def test_a_list_becomes_json_data_and_is_not_changed():
    task = {
        "problem": np.str_("x"),
        "answer": np.int64(3),
        "grid": np.eye(1),
        "on": datetime.date(2020, 1, 2),
    }
    assert data([task]) == [{"problem": "x", "answer": 3, "grid": [[1.0]], "on": "2020-01-02"}]
    assert type(task["answer"]) is np.int64
    with pytest.raises(UserError, match="task 2 of the list, column 'answer': a task holds JSON data only"):
        data([task, {"problem": "x", "answer": object()}])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/word.csv", "Did you mean data/words.csv"),
        ("data/words", "Did you mean data/words.csv"),
        ("dta/words.csv", "There is no task file"),
        ("words", "There is no task file"),
        ("./a/b", "There is no task file"),
        ("data", "is a folder"),
        ("x" * 5000, "Cannot read"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistyped_path_never_reaches_the_hub(tmp_path, monkeypatch, source, message):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "words.csv").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "fetch_data_set", pytest.fail)
    with pytest.raises(UserError, match=message):
        data(source)


def test_limits_are_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"column 'problem': .* limit of 8,000,000 characters"):
        data([{"problem": "x" * 8_000_001}])
    monkeypatch.setattr(sources, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="limit of 2 tasks"):
        data([{"problem": "x"}] * 3)
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 1000)
    for content in (b"x" * 2000, gzip.compress(b"x" * 2000)):
        (tmp_path / "big.csv").write_bytes(content)
        with pytest.raises(UserError, match="limit of 1,000 bytes"):
            data(str(tmp_path / "big.csv"))


def test_parquet_as_dapo_publishes_it(tmp_path, monkeypatch):
    import pyarrow.parquet

    records = [
        {"prompt": [{"role": "user", "content": f"{n}+0"}], "reward_model": {"ground_truth": f"00{n}"}}
        for n in range(3)
    ]
    path = tmp_path / "dapo [1].parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records * 4), path)
    rows = read_rows(str(path), FIELDS, {})
    assert len(rows) == 12
    assert (rows[1].data["problem"], rows[1].data["answer"]) == (records[1]["prompt"], "001")
    assert rows[1].where("answer") == f"{path}, row 2, column 'reward_model.ground_truth'"

    monkeypatch.setattr(parquet, "MAX_ROWS", 10)
    assert [task["answer"] for task in data(str(path))] == ["000", "001", "002"]

    path.write_text("not Parquet")
    with pytest.raises(UserError, match="cannot be read as Parquet"):
        data(str(path))


def test_parquet_keeps_the_column_types_of_datasets(tmp_path):
    import datasets

    features = datasets.Features({"problem": datasets.Value("string"), "extra": datasets.Json()})
    tasks = [{"problem": "a", "extra": {"x": 1}}, {"problem": "b", "extra": {"y": [2]}}]
    datasets.Dataset.from_list(tasks, features).to_parquet(tmp_path / "tasks.parquet")
    assert data(str(tmp_path / "tasks.parquet")) == tasks
