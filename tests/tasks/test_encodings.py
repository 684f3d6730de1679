import json

import pytest

import treegym
from tests.support import cli
from tests.support.envs import write_env
from treegym import UserError
from treegym.config.loader import load_config
from treegym.config.schema import RunConfig
from treegym.tasks.files import read_rows

WORDS = {
    "Windows-1251": ["кот", "дом", "сова"],
    "Windows-1250": ["żółw", "kot", "pies"],
    "Windows-1252": ["café", "it’s 5€", "Straße"],
    "UTF-16": ["кот", "żółw", "café"],
}
FORMS = {
    "words.csv": lambda words: "answer,category\r\n" + "".join(f"{word},thing\r\n" for word in words),
    "words.jsonl": lambda words: "\n".join(json.dumps({"answer": w}, ensure_ascii=False) for w in words),
}


def answers(folder, content, encoding=None, name="words.csv"):
    (folder / name).write_bytes(content)
    return [row.data["answer"] for row in read_rows(str(folder / name), {}, {}, encoding)]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", WORDS)
def test_the_encoding_is_detected_and_named(tmp_path, capsys, encoding, name):
    words = WORDS[encoding]
    assert answers(tmp_path, FORMS[name](words).encode(encoding), name=name) == words
    warning = capsys.readouterr().err
    assert f"{name} is read as {encoding}" in warning and words[0] in warning and "--encoding" in warning


@pytest.mark.parametrize(
    "word",
    [
        "owl",
        "кот",
        "\x1b[31mred\x1b[0m",
        "~{ab~}",
        "1+AGE-2",
        "<meta charset='cp1251'> é",
        "x" * 300_000 + "é",
    ],
    ids=lambda word: ascii(word[:10]),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, capsys, word, encoding):
    assert answers(tmp_path, f"answer\n{word}\n".encode(encoding)) == [word]
    assert capsys.readouterr().err == ""


def test_a_named_encoding_wins_and_needs_no_warning(tmp_path, capsys):
    content = "answer\nniño\n".encode("cp1252")
    assert answers(tmp_path, content, "cp1252") == ["niño"]
    assert answers(tmp_path, content, "cp1250") == ["nińo"]
    assert answers(tmp_path, "answer\nniño\n".encode("utf-8-sig"), "utf-8") == ["niño"]
    assert capsys.readouterr().err == ""


MIXED = "answer\ncafé\n".encode() + "naïve\n".encode("cp1252")


@pytest.mark.parametrize(("content", "line"), [(MIXED, 3), ("answer\nсобака\n".encode("cp1251"), 2)])
def test_bytes_that_are_not_in_the_named_encoding_are_refused(tmp_path, content, line):
    with pytest.raises(UserError, match=f"line {line}: .* Save the file as UTF-8"):
        answers(tmp_path, content, "utf-8")


def test_the_warning_shows_what_mixed_encodings_became(tmp_path, capsys):
    garbled, _ = answers(tmp_path, MIXED)
    assert f"Is {garbled!r} wrong?" in capsys.readouterr().err


def test_commands_and_python_take_an_encoding(tmp_path):
    env, tasks, out = write_env(tmp_path, "counter"), tmp_path / "tasks.csv", tmp_path / "out"
    tasks.write_bytes("number\nкот\n".encode("koi8-r"))
    flags = ["--model", "oracle", "--runtime", "inline", "--tasks", tasks, "--out", out]
    cli.treegym("profile", env, *flags, "--encoding", "koi8-r")
    assert json.loads((out / "episodes.jsonl").read_text().splitlines()[0])["task"] == {"number": "кот"}
    arguments = {"runtime": "inline", "tasks": tasks}
    assert treegym.profile(env, model="oracle", out=out, encoding="koi8_r", **arguments)["episodes"] == 4
    with pytest.raises(UserError, match=r"tasks of counter have changed"):
        treegym.profile(env, model="oracle", out=out, encoding="cp1251", **arguments)
    with treegym.make(env, encoding="koi8-r", **arguments) as game:
        assert game.reset(seed=0)[0]["messages"][0]["content"] == "Say кот."
    for wrong in ("klingon", "base64"):
        with pytest.raises(UserError, match=f"Unknown encoding '{wrong}'"):
            treegym.make(env, encoding=wrong, **arguments)


@pytest.mark.parametrize(
    ("first_line", "encoding"), [("", "cp1251"), ("", "utf-16"), ("# coding: cp1251\n", "cp1251")]
)
def test_configs_and_templates_are_decoded_alike(tmp_path, first_line, encoding):
    from treegym.system.text import read_template

    config, template = tmp_path / "run.toml", tmp_path / "chat.jinja"
    config.write_bytes(f'{first_line}[model]\r\nname = "m"\r\nstop = ["Конец ответа"]\r\n'.encode(encoding))
    assert load_config(RunConfig, ["frozenlake"], {}, config=config).model.stop == ["Конец ответа"]
    template.write_bytes("Отвечай кратко.\r\n{{ messages }}".encode(encoding))
    found = read_template(str(template))
    assert found == "Отвечай кратко.\n{{ messages }}"


@pytest.mark.parametrize("words", [["árbol", "araña", "país"], ["naïve", "window", "owl", "horse"]])
def test_a_near_tie_goes_to_windows_1252(tmp_path, words):
    assert answers(tmp_path, FORMS["words.csv"](words).encode("cp1252")) == words
