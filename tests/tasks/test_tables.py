import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treegym import UserError
from treegym.tasks.files import read_rows
from treegym_sdk.manifest import Field

FIELDS = {"answer": Field(aliases=["word"], required=True), "category": Field()}
CLEAN = 'answer,category,split\n007,spy,train\nNA,"none, really",train\nCafé,drink,test\n1.10,number,test\n'
TASKS = [
    {"answer": "007", "category": "spy", "split": "train"},
    {"answer": "NA", "category": "none, really", "split": "train"},
    {"answer": "Café", "category": "drink", "split": "test"},
    {"answer": "1.10", "category": "number", "split": "test"},
]


def rewritten(text, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(csv.reader(io.StringIO(text)))
    return out.getvalue()


SPELLINGS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n"),
    "no last newline": str.rstrip,
    "excel unicode text": lambda text: rewritten(text, delimiter="\t", lineterminator="\r\n").encode(
        "utf-16"
    ),
    "utf-16 le unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16 be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "semicolons": lambda text: rewritten(text, delimiter=";"),
    "sep line": lambda text: "sep=;\n" + rewritten(text, delimiter=";"),
    "pipes": lambda text: rewritten(text, delimiter="|"),
    "all quoted": lambda text: rewritten(text, quoting=csv.QUOTE_ALL),
    "header case and spaces": lambda text: text.replace("answer,category", " Answer ,CATEGORY", 1),
    "alias": lambda text: text.replace("answer", "Word", 1),
    "split case": lambda text: text.replace(",train", ", Train ").replace(",test", ",TEST."),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n"),
    "title": lambda text: 'My "best" words, 2nd list\n\n' + text,
    "padded title": lambda text: "Words;;\n;;\n" + rewritten(text, delimiter=";"),
    "title as wide as the table": lambda text: "Words,second list,final\n" + text,
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "row numbers": lambda text: "".join(f"{n or ''},{line}\n" for n, line in enumerate(text.splitlines())),
    "repeated header": lambda text: text + "\ufeff" + text.partition("\n")[0],
    "code fence": lambda text: f"```csv\n{text}```\n",
    "all at once": lambda text: (
        ("sep=;\nWords\n\n" + rewritten(text, delimiter=";")).replace("\n", "\r\n").encode("cp1252")
    ),
}


def read(folder, content, fields=FIELDS, columns=None, name="words.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(str(path), fields, columns or {})


def data(rows):
    return [row.data for row in rows]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_tasks(tmp_path, spelling):
    assert data(read(tmp_path, SPELLINGS[spelling](CLEAN))) == TASKS


def test_every_spelling_of_the_public_word_list(tmp_path, shared_data):
    text = (shared_data / "q20" / "q20_nouns.csv").read_text()
    expected = list(csv.DictReader(io.StringIO(text)))
    assert len(expected) == 200
    for name, spell in SPELLINGS.items():
        assert data(read(tmp_path, spell(text))) == expected, name


@pytest.mark.parametrize("separator", ",;\t")
def test_the_header_is_found_when_no_fields_are_declared(tmp_path, separator, capsys):
    text = "Questions\n\n" + rewritten('prompt,target\n"a, b",1\nc; d,2\n', delimiter=separator)
    assert data(read(tmp_path, text, {})) == [
        {"prompt": "a, b", "target": "1"},
        {"prompt": "c; d", "target": "2"},
    ]
    assert "line 3 is the header" in capsys.readouterr().err


def test_a_task_that_spells_a_field_is_not_the_header(tmp_path):
    words = ["cat", "dog", "owl", "bee", "ant", "eel", "answer", "fox"]
    assert [row.data["answer"] for row in read(tmp_path, "\n".join(["word", *words]))] == words
    with pytest.raises(UserError, match="no column 'answer' or 'word'"):
        read(tmp_path, "\n".join(words))


def test_tsv_need_not_quote(tmp_path):
    rows = read(tmp_path, 'answer\tcategory\n"Yes" he said\t12" nail\n', name="words.tsv")
    assert data(rows) == [{"answer": '"Yes" he said', "category": '12" nail'}]


def test_a_row_knows_its_line_and_the_files_own_column_name(tmp_path):
    rows = read(tmp_path, 'sep=;\nTitle\nWord;Category\n\n"two\nlines";a\nowl;b\n')
    assert rows[0].data["answer"] == "two\nlines"
    assert rows[1].where("answer") == f"{tmp_path}/words.csv, line 7, column 'Word'"
    assert rows[0].where() == f"{tmp_path}/words.csv, line 5"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("answer,category\nowl,bird\n ,fish\n", "line 3, column 'answer': the value is empty"),
        ("answer,category\nowl,bird\n1,000,number\n", "line 3, column 3: the row has 3 cells"),
        ('answer,category\n"owl,bird\ncat,pet\n', "line 2: a quoted value is not closed"),
        ("anser,category\nowl,bird\n", "--column answer=anser"),
        ("answer,answer\na,b\n", "two columns are named 'answer'"),
        ("Answer,ANSWER\na,b\n", "could be 'answer'"),
        ("id,answer\n1,owl\n2,cat\n1,dog\n", r"line 4, column 'id': duplicate id '1', also at .*line 2"),
        ("answer,split\nowl,train\nTotal: 1\n", "line 3, column 'split': other tasks have a split"),
        ("answer\n", "holds no tasks"),
        ("", "holds no tasks"),
        ("answer\no\0wl\n", "line 2: a zero byte"),
        (b"PK\x03\x04rest", "spreadsheet"),
        (gzip.compress(b"answer\nowl\n", mtime=0)[:-6], "damaged gzip"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


CELLS = st.text(st.sampled_from("ab0 ,;\t|\"'\né€#"), min_size=1).filter(lambda cell: cell == cell.strip())


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, encoding, ending):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=ending).writerows([("answer", "category"), *rows])
    found = read(tmp_path_factory.getbasetemp(), out.getvalue().encode(encoding))
    assert data(found) == [{"answer": answer, "category": category} for answer, category in rows]


PIECES = [
    b"answer",
    b"id",
    b"tags",
    b"sep=",
    b"\xff\xfe",
    b"\x1f\x8b",
    b"```",
    *map(str.encode, ',;\t"\n\r{}[]: 1'),
]


@given(
    content=st.lists(st.sampled_from(PIECES) | st.binary(max_size=2), max_size=30).map(b"".join),
    name=st.sampled_from(["t.csv", "t.tsv", "t.jsonl"]),
)
def test_any_bytes_give_tasks_or_a_refusal_that_names_the_file(tmp_path_factory, content, name):
    try:
        rows = read(tmp_path_factory.getbasetemp(), content, name=name)
    except UserError as error:
        assert name in str(error)
    else:
        assert rows and all(row.data["answer"] for row in rows)
