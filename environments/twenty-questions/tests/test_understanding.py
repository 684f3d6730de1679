"""How much of what players write is understood. `pytest -s` prints the figures.

Tune only on what the tuning half prints: the other half shows nothing but its counts.
"""

import hashlib
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import treegym
from tests.support.playing import say

PACKAGE = Path(__file__).parents[1] / "treegym_twenty_questions"
NOUNS = tomllib.loads((PACKAGE / "nouns.toml").read_text(encoding="utf-8"))
CATEGORIES = {names.split("|")[0]: category for category, entries in NOUNS.items() for names in entries}
GUESSED = ["horse", "apple", "fire engine", "scissors", "watch"]


@pytest.fixture(scope="module")
def env():
    with treegym.make("twenty-questions", runtime="inline", options={"max_guesses": 0}) as env:
        yield env


@pytest.fixture
def package(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE.parent)


def half(file, held_out):
    """The lines of a set whose hash puts them in this half."""
    lines = Path(__file__).with_name(file).read_text(encoding="utf-8").splitlines()
    return [
        line
        for line in lines
        if not line.startswith("#") and hashlib.sha256(line.encode()).digest()[0] % 2 == held_out
    ]


def play(env, noun, reply):
    env.reset(options={"task": {"answer": noun, "category": CATEGORIES[noun]}})
    return say(env, reply)


def worded(line, name, article):
    line = line.replace("{a}", article + name).replace("{n}", name).replace("{N}", name.capitalize())
    return line.replace("\\n", "\n")


def guess_wins(line):
    """It must win for each of five nouns, and for none when the secret is another."""
    from treegym_twenty_questions import guesses, replies

    for name in GUESSED:
        reply = worded(line, name, {"apple": "an ", "scissors": ""}.get(name, "a "))
        winning = guesses.winning_names(replies.without_thinking(reply), CATEGORIES[name])
        if [noun for noun in CATEGORIES if noun in winning] != [name]:
            return False
    return True


def outcome(env, line):
    """`right` takes both the yes and the no. One answer against its label is `wrong`."""
    question, *nouns = line.split(" | ")
    yes, no = (play(env, noun, question)[0] for noun in nouns)
    return "right" if (yes, no) == ("yes", "no") else "wrong" if yes == "no" or no == "yes" else "n/a"


@pytest.mark.parametrize("held_out", [False, True], ids=["tuning", "held out"])
def test_95_percent_of_guesses_win(package, held_out):
    won = {line: guess_wins(line) for line in half("guesses.txt", held_out)}
    wins, total = sum(won.values()), len(won)
    print(f"\n{wins} of {total} guesses", *(line for line in won if not won[line] and not held_out), sep="\n")
    assert wins >= 0.95 * total


@pytest.mark.parametrize("held_out", [False, True], ids=["tuning", "held out"])
def test_85_percent_of_questions_are_answered_rightly(env, held_out):
    outcomes = {line: outcome(env, line) for line in half("questions.txt", held_out)}
    counts = Counter(outcomes.values())
    print(f"\n{counts}", *(line for line in outcomes if outcomes[line] != "right" and not held_out), sep="\n")
    assert counts["right"] >= 0.85 * counts.total() and counts["wrong"] <= 0.02 * counts.total()


@pytest.mark.parametrize(
    ("noun", "reply", "expected"),
    [
        ("horse", "I'm going with horse.", ("yes", 1, True)),
        ("horse", "Am I right that it is a horse?", ("yes", 1, True)),
        ("horse", "It's not a cow, it's a horse.", ("yes", 1, True)),
        ("horse", "Does it have a horse?", ("n/a", 0, False)),
        ("horse", "I don't think it's a horse.", ("n/a", 0, False)),
        ("horse", "Can you ride it?", ("yes", 0, False)),
        ("cat", "Is it typically kept as a pet?", ("yes", 0, False)),
        ("horse", "Is it larger than a typical house cat?", ("yes", 0, False)),
        ("bat", "Is it a bird that swims or flies?", ("no", 0, False)),
        ("cat", "Is it a wild animal or a pet?", ("yes", 0, False)),
        ("saw", "Is it a cutting tool?", ("yes", 0, False)),
        # Known words in another role are not taken for the attribute.
        ("saw", "Can you cut it?", ("n/a", 0, False)),
        ("saw", "Is it used for cutting metal?", ("n/a", 0, False)),
        ("bee", "Does it have wings that are yellow?", ("n/a", 0, False)),
        ("kettle", "Do you cook meat in it?", ("n/a", 0, False)),
    ],
)
def test_a_reply_is_taken_as_it_is_meant(env, noun, reply, expected):
    assert play(env, noun, reply) == expected


def test_each_wording_has_one_meaning_and_each_plain_question_its_own(package):
    from treegym_twenty_questions import answerer, guesses, table

    meanings = set(table.wordings())
    assert len(dict(meanings)) == len(meanings) and not {(), ("in",), ("to",), ("have",)} & set(
        dict(meanings)
    )
    for attribute, text in table.questions().items():
        question = answerer.Question(text, "anything")
        for noun in list(table.nouns().values())[::7]:
            assert question.answer(guesses.Secret(noun.name, [], noun.category)) is noun.has(attribute), text
