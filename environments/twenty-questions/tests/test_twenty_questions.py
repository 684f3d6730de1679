import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treegym
from tests.support.cli import treegym as command
from tests.support.docker import need_docker
from tests.support.playing import played, say, transcripts
from tests.support.tiny import SMOL

NAME = "twenty-questions"


@pytest.fixture(scope="module")
def env():
    with treegym.make(NAME, runtime="inline") as env:
        yield env


@pytest.fixture(scope="module")
def echoed():
    """A game whose answerer says what the test tells it to."""
    script = {"reply": "yes"}

    def answerer(messages):
        script["heard"] = messages
        return script["reply"]

    with treegym.make(NAME, runtime="inline", roles={"answerer": answerer}) as env:
        yield env, script


def ask(env, secret, reply, category="animal", **task):
    env.reset(options={"task": {"answer": secret, "category": category, **task}})
    return say(env, reply)


@pytest.mark.parametrize(
    ("secret", "reply"),
    [
        ("Dog", "Is it a dog?"),
        ("Dog", "dog"),
        ("Dog", "**IS IT THE DOG?!**"),
        ("Dog", "Are they dogs?"),
        ("Dog", "Question 7: Is the animal you're thinking of a dog?"),
        ("Dog", "It is a pet. It barks.\nIs it a dog? I hope so."),
        ("Dog", "It barks. My final guess is: dog."),
        ("Dog", "<think>Is it a cat? Is it a cow?</think>Is it a dog, perhaps?"),
        ("Dog", "Based on the clues, is it a dog?"),
        ("Dog", "Got it — is it a dog?"),
        ("Dog", "Turn 5: Is it a dog?"),
        ("Drums", "Is it a drum?"),
        ("Goose", "Are they geese?"),
        ("Wolf", "wolves"),
        ("Butterfly", "Is it butterflies?"),
        ("Scissors", "Is it a pair of scissors?"),
        ("The Joker", "Is it Joker?"),
        ("Spider Man", "Is it Spider-Man?"),
        ("John F Kennedy", "A president. Is it John F. Kennedy?"),
        ("Crème brûlée", "Is it creme brulee?"),
        ("Salt and pepper", "Is it salt & pepper?"),
        ("熊猫", "Is it 熊猫?"),
    ],
)
def test_naming_the_secret_wins(env, secret, reply):
    assert ask(env, secret, reply) == ("yes", 1, True)


@pytest.mark.parametrize(
    ("secret", "reply"),
    [
        ("Dog", "Is it bigger than a dog?"),
        ("Dog", "Is it a hot dog?"),
        ("Dog", "Is it a dog bowl?"),
        ("Dog", "Is it not a dog?"),
        ("Dog", "Is it a kind of dog?"),
        ("Dog", "Does it eat dogs?"),
        ("Dog", "Is it a dog or a cat?"),
        ("Dog", "Is it a cat, cow, dog?"),
        ("Dog", "Is it a dog? Is it a cat?"),
        ("Dog", "Is it a cat, is it a dog?"),
        ("Dog", "Well, is it a cat, is it a dog?"),
        ("Dog", "Is it a cat? Is it a dog?"),
        ("Dog", "Is it a dog? Or a cat."),
        ("Dog", "Is it a cat\nIs it a dog?"),
        ("Dog", "It is a cat. It is a dog."),
        ("Dog", "cat\ncow\ndog?"),
        ("Dog", "<think>Is it a dog?"),
        ("Hot dog", "Is it a dog?"),
        ("Cap", "Is it capes?"),
        ("Shorts", "Is it short?"),
        ("Glasses", "Is it glass?"),
        ("C++", "Is it C?"),
    ],
)
def test_nothing_else_wins_even_if_the_answerer_agrees(echoed, secret, reply):
    game, script = echoed
    script["reply"] = "Yes! You win."
    assert ask(game, secret, reply)[1:] == (0, False)


@pytest.mark.parametrize("aliases", [["couch", "settee"], "couch|settee", '["settee"]'])
def test_listed_aliases_win(env, aliases):
    assert ask(env, "Sofa", "Is it a settee?", aliases=aliases)[1] == 1
    assert ask(env, "Sofa", "Is it a settee?")[1] == 0


NOUNS = st.from_regex(r"[bdfgkmpz][aeiou][bdgkmpz]{2}[aiu][bdgkmp]", fullmatch=True)


@given(
    nouns=st.lists(NOUNS, min_size=2, max_size=6, unique=True),
    place=st.integers(0, 5),
    joiner=st.sampled_from([" ", ", ", " or a ", "/", "? Is it a ", "? ", "?\n"]),
)
def test_a_noun_wins_alone_and_never_in_a_list(env, nouns, place, joiner):
    secret = nouns[place % len(nouns)]
    assert ask(env, secret.title(), f"Is it a {secret}?")[1] == 1
    assert ask(env, secret.title(), f"Is it a {joiner.join(nouns)}?")[1] == 0


@given(text=st.text(), opening=st.sampled_from(["", "Is it ", "Does it start with ", "Is it a dog or "]))
def test_the_player_sees_one_of_three_words_whatever_anyone_writes(env, echoed, text, opening):
    game, script = echoed
    script["reply"] = f"{text} It is an axolotl."
    assert ask(game, "Axolotl", "Is it alive?")[0] in ("yes", "no", "n/a")
    assert ask(env, "Cat", opening + text)[0] in ("yes", "no", "n/a")


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Yes, a dog is alive.", "yes"),
        ("**No.** It is a dog", "no"),
        ("<think>No wait, a dog...</think> YES", "yes"),
        ('{"answer": "no"}', "no"),
        ("A dog breathes, so the answer is yes.", "yes"),
        ("No idea", "n/a"),
        ("Yes and no", "n/a"),
        ("Yesterday it was a dog", "n/a"),
        ("Not sure", "n/a"),
        ("N/A", "n/a"),
    ],
)
def test_the_answerer_knows_the_secret_and_cannot_leak_it(echoed, written, shown):
    game, script = echoed
    script["reply"] = written
    game.reset(options={"task": {"answer": "Dog", "category": "animal"}})
    observation = game.step("Hmm. " * 2000 + "Is it alive?")[0]
    assert observation["messages"][-1]["content"] == shown
    assert "dog" not in json.dumps(observation).lower() and "animal" in json.dumps(observation)
    assert "Dog" in script["heard"][0]["content"] and script["heard"][1]["content"] == "Is it alive?"


@pytest.mark.parametrize(
    ("secret", "category", "answers"),
    [
        (
            "Dog",
            "animal",
            {
                "yes": "Is it alive?|Is it a living thing?|Does it have 4 legs?|Is it usually kept as a pet?"
                "|Is the animal a type of mammal?|Is it bigger than a breadbox?|Is it a cat, a dog or a cow?"
                "|Is it a domestic animal?|Is it not a bird?|Is it smaller than an elephant?",
                "no": "Can it fly?|Is it a cat?|Is it a wild animal?|Does it live in the ocean?"
                "|Is it an animal that flies?|Is it bigger than a dog?|Is it made of metal?",
                "n/a": "Is it brown?|Does it eat fish?|Is it a hound?|What is it?|Is it alive? Is it big?|",
            },
        ),
        (
            "Sea Cucumber",
            "animal",
            {
                "yes": "Is it an animal?|Does it start with S?|Does its name end with the letter 'r'?"
                "|Does it have more than 5 letters?|Is it two words?|Does it contain the letter m?"
                "|Is the first letter between N and Z?|Does it come after rabbit alphabetically?",
                "no": "Is it a cucumber?|Does it begin with a vowel?|Is the second letter A?"
                "|Does it have 12 letters?|Is the first letter before M in the alphabet?",
                "n/a": "Is it alive?|Is it bigger than a cat?",
            },
        ),
        ("Mouse", "electronics", {"yes": "Is it electronic?", "n/a": "Does it have fur?"}),
        ("Eagle", "animal", {"yes": "Can it fly?|Great, is it a bird?", "no": "Is it a fly?"}),
        ("Chair", "furniture", {"yes": "Can you sit on it?", "no": "Can you eat it?"}),
    ],
)
def test_the_default_answerer(env, secret, category, answers):
    expected = {question: shown for shown, line in answers.items() for question in line.split("|")}
    assert {question: ask(env, secret, question, category)[0] for question in expected} == expected


def test_the_oracle_finds_every_noun_by_asking(tmp_path):
    train, test = (played(NAME, tmp_path / split, split=split) for split in ("train", "test"))
    assert (len(train), len(test), len({episode.task_id for episode in train + test})) == (192, 48, 240)
    assert list(Counter(episode.task["category"] for episode in test).values()) == [6] * 8
    for episode in train + test:
        assert episode.reward == 1 and 2 <= len(episode.turns) <= 10
        assert "oracle_reads_secret" not in episode.info


def test_idle_finds_none(tmp_path):
    for split in ("train", "test"):
        episodes = played(NAME, tmp_path / split, "idle", split=split, options={"max_questions": 2})
        assert {(episode.reward, len(episode.turns)) for episode in episodes} == {(0, 2)}


def test_the_twentieth_turn_is_the_last(env):
    for last, reward in (("Is it a dog?", 1), ("Is it a cat?", 0)):
        steps = [ask(env, "Dog", "Is it alive?"), *(say(env, "Is it alive?") for _ in range(18))]
        assert not any(done for _, _, done in steps)
        assert say(env, last)[1:] == (reward, True)


def test_the_oracle_wins_on_a_users_nouns_and_says_where_it_peeked(shared_data, tmp_path):
    path = shared_data / "q20" / "q20_nouns.csv"
    episodes = [
        episode
        for split in ("train", "test")
        for episode in played(NAME, tmp_path / split, split=split, tasks=path)
    ]
    assert [episode.reward for episode in episodes] == [1] * 200
    assert all(("oracle_reads_secret" in episode.info) == (len(episode.turns) == 1) for episode in episodes)


@pytest.mark.parametrize("task", [{"answer": "?!"}, {"answer": ["a"]}, {"answer": "a", "aliases": "[oops"}])
def test_a_bad_task_is_refused(env, task):
    with pytest.raises(treegym.UserError, match=r"answer|aliases"):
        env.reset(options={"task": task})


@pytest.mark.parametrize("runtime", ["venv", pytest.param("docker", marks=pytest.mark.slow)])
def test_runtimes_give_the_same_transcripts(runtime, tmp_path):
    if runtime == "docker":
        need_docker()
    isolated = played(NAME, tmp_path / runtime, runtime=runtime, limit=8)
    assert [episode.reward for episode in isolated] == [1] * 8
    assert transcripts(isolated) == transcripts(played(NAME, tmp_path / "inline", limit=8))
    with treegym.make(NAME, runtime=runtime, roles={"answerer": lambda messages: "No, a dog."}) as env:
        assert ask(env, "Dog", "Is it alive?") == ("no", 0, False)


@pytest.mark.slow
def test_training_against_a_real_answerer(tmp_path):
    (tmp_path / "nouns.csv").write_text("answer,category,split\nyak,animal,train\nemu,animal,test\n")
    flags = "--steps 2 --batch 1 --rollouts 2 --max-tokens 8 --option max_questions=2"
    files = ["--tasks", tmp_path / "nouns.csv", "--out", tmp_path / "run"]
    command("train", NAME, "--model", SMOL, "--role", f"answerer={SMOL}", *flags.split(), *files)
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [row["reward"] for row in rows if row["step"]] == [0, 0]
