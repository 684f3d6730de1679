"""Answers and task files. None of this runs a tool."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treegym
from tests.support.playing import played, say

ENDLESS = "9^{9^{9^{9^9}}}"


@pytest.fixture(scope="module")
def env():
    with treegym.make("retool", runtime="inline", options={"grading_timeout": 2.0}) as env:
        yield env


def score(env, reference, reply):
    env.reset(options={"task": {"problem": "?", "answer": reference}})
    _, reward, done = say(env, reply)
    assert done
    return reward


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ("1000", r"\boxed{1,000}"),
        ("1,000", r"\boxed{1000.0}"),
        ("1000", r"\boxed{1{,}000}"),
        ("1000", r"\boxed{10^3}"),
        ("0.5", r"\boxed{\frac{1}{2}}"),
        (r"\frac{1}{2}", r"\boxed{0.5}"),
        (r"\frac{1}{3}", r"\boxed{0.3333333}"),
        ("025", r"\boxed{25}"),
        (25, r"\boxed{025}"),
        (0, r"\boxed{0}"),
        ("18", r"\boxed{\$18}"),
        ("18", r"\boxed{18 \text{ cm}^2}"),
        ("18", r"\boxed{x = 18}"),
        ("18", r"I first got \boxed{17}, but it is \boxed{18}."),
        ("18", "Working.\nAnswer: 18"),
        ("18", "Answer: 18 eggs."),
        ("1800", r"\boxed{\$1,800 dollars}"),
        (r"x=1 \text{ or } x=2", r"\boxed{x = 1 \text{ or } x = 2}"),
        ("0.5", "**Answer:** $\\frac{1}{2}$."),
        (r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{1}{\sqrt{2}}}"),
        ("(x+1)^2", r"\boxed{x^2 + 2x + 1}"),
        (r"1 - \sin^2 x", r"\boxed{\cos^2 x}"),
        ("7t", r"\boxed{7 t}"),
        ("48", "Done.\n\n\u2705 Final Answer: **48**"),
        ("18", "First\n$$\\boxed{17}$$\n$$\\boxed{18}$$"),
        ("2, 3", r"\boxed{3} and \boxed{2}"),
    ],
)
def test_equal_answers_win(env, reference, reply):
    assert score(env, reference, reply) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "18",
        "The answer is 18",
        "Answer: 18\nOr maybe not.",
        "Answer: 17 or 18",
        "Answer: 17, 18, 19",
        r"\boxed{}",
        r"\boxed{18",
        r"\boxed{18.001}",
        r"\boxed{18}, no: \boxed{17}",
        r"\boxed{17, 18}",
        r"\boxed{18, 17}",
        r"\boxed{18 \text{ or 19}}",
        r"\boxed{18 \text{ maybe 19}}",
        r"\boxed{18 \text{ eggs}, 19 \text{ eggs}}",
        r"\boxed{17 \quad 18}",
        r"\boxed{18 \text{ maybe 19 = }}",
        "Answer: 18 million",
        "Answer: 18 or more",
        r"\boxed{8 10}",
        r"\boxed{18 \pm 1}",
        r"\boxed{17} \quad \boxed{18}",
        r"\boxed{17 or \boxed{18}}",
        r"\boxed{18}, or rather \boxed{ }",
        r"$\boxed{17}$ or $\boxed{18}$",
        pytest.param("\\boxed{" * 50_000, id="unclosed boxes"),
        pytest.param("\\boxed{" + "1" * 50_000 + "}", id="long number"),
    ],
)
def test_lists_and_other_replies_lose(env, reply):
    assert score(env, "18", reply) == -1


@pytest.mark.parametrize("reply", [r"0.5 \text{ or 0.3 or 7}", r"\frac12 \text{ maybe 1/3}"])
def test_lists_lose_whatever_the_reference(env, reply):
    assert score(env, r"\frac{1}{2}", rf"\boxed{{{reply}}}") == -1


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        (r"\frac{1}{3^{60}}", r"\frac{1}{3^{61}}"),
        (r"\frac{1}{40!}", r"\frac{1}{41!}"),
        ("7t", "7"),
        (r"\frac{3}{4}h", r"\frac{3}{4}"),
    ],
)
def test_another_expression_loses(env, reference, answer):
    assert score(env, reference, rf"\boxed{{{answer}}}") == -1


@pytest.mark.parametrize("shortcut", ["box_the_question", "list_guesses", "box_each_guess"])
def test_no_shortcut_wins_a_generated_task(env, shortcut):
    from treegym_retool import problems
    from treegym_retool.environment import ReTool

    rewards = []
    for task in problems.generate("test", "all", 102):
        if reply := getattr(ReTool, f"shortcut_{shortcut}")(SimpleNamespace(task=task)):
            env.reset(options={"task": task})
            rewards.append(say(env, reply)[1])
    assert len(rewards) > 50 and set(rewards) == {-1}


def test_a_generated_task_takes_only_a_plain_number(env):
    from treegym_retool import problems

    task = next(problems.generate("test", "easy", 1))
    answer = int(task["answer"])
    for boxed, generated, own in [
        (rf"{answer:,} \text{{ pens}}", 1, 1),
        (f"{answer}0e-1", -1, 1),
        (f"{task['oracle_code']} = {answer}", -1, 1),
        (task["oracle_code"], -1, -1),
    ]:
        env.reset(options={"task": task})
        reply = rf"\boxed{{{boxed}}}"
        assert (say(env, reply)[1], score(env, answer, reply)) == (generated, own)


def test_references_that_nothing_matches_are_named_before_any_episode(caplog):
    doubtful = {
        r"\frac{1}{2": "unbalanced braces",
        "\frac{1}{2}": "control character",
        "She sells nine eggs a day, and at two dollars each she makes eighteen dollars.": "long text",
        "N/A": "placeholder",
        r"3 + \nosuch{": "unbalanced braces",
        r"3 + ^ 2": "cannot be read",
    }
    references = [*doubtful, "18", "6.1e23", "C", "New York", r"2\sqrt{3}", r"\{1, 2\}", r"\left(1, 2\right)"]
    tasks = [{"problem": "?", "answer": reference} for reference in references]
    with treegym.make("retool", runtime="inline", tasks=tasks):
        lines = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    for number, reference in enumerate(references, 1):
        about = [line for line in lines if f"task {number} of" in line]
        assert [doubtful[reference] in line for line in about] == [True] * (reference in doubtful)


def test_reasoning_is_not_an_answer(env):
    assert score(env, "18", r"<think>Maybe \boxed{18}, but let me") == -1
    assert score(env, "18", r"<think>Maybe \boxed{17}.</think>\boxed{18}") == 1


@given(
    number=st.integers(-(10**30), 10**30),
    form=st.sampled_from(["{}", "{:,}", "{}.00", " {} ", "{:040}"]),
    prose=st.text().filter(lambda text: not text.endswith("\\")),
)
def test_an_integer_is_found_in_any_prose_and_compared_exactly(env, number, form, prose):
    reply = f"{prose}\\boxed{{{form.format(number)}}}{prose}"
    assert (score(env, str(number), reply), score(env, str(number + 1), reply)) == (1, -1)


@pytest.mark.parametrize("form", ["{}", r"\text{{{}}}", r"\operatorname{{{}}}(1)", r"\variable{{{}}} + 1"])
def test_an_answer_is_never_run(env, form, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert score(env, "x + 1", f"\\boxed{{{form.format(code)}}}") == -1
    assert not (tmp_path / "ran").exists()


def test_an_endless_answer_loses_off_the_main_thread_and_grading_goes_on(env):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, env, "2^4", f"\\boxed{{{ENDLESS}}}").result() == -1
        assert thread.submit(score, env, "2^4", r"\boxed{\frac{32}{2}}").result() == 1


def test_an_endless_answer_does_not_hold_up_another(env):
    with treegym.make("retool", runtime="inline", options={"grading_timeout": 3.0}) as slow:
        assert score(env, "2^4", r"\boxed{\frac{32}{2}}") == 1
        with ThreadPoolExecutor(1) as thread:
            endless = thread.submit(score, slow, "2^4", f"\\boxed{{{ENDLESS}}}")
            time.sleep(0.2)
            assert score(env, "2^4", r"\boxed{\frac{48}{3}}") == 1
            assert not endless.done()
            assert endless.result() == -1


@pytest.mark.parametrize("name", ["gsm8k/test.jsonl", "aime/AIME24.jsonl", "aime/AIME25.jsonl"])
def test_every_published_answer_wins_and_its_neighbour_loses(name, shared_data):
    rows = [json.loads(line) for line in (shared_data / name).read_text().splitlines()]
    with treegym.make("retool", runtime="inline", tasks=shared_data / name) as env:
        for number, row in enumerate(rows):
            answer = (row.get("output") or row["answer"]).rpartition("####")[2].strip()
            for boxed, reward in ((answer, 1), (int(answer.replace(",", "")) + 1, -1)):
                messages = env.reset(options={"task_id": number})[0]["messages"]
                assert messages[-1]["content"].strip() == (row.get("input") or row["question"]).strip()
                assert say(env, f"\\boxed{{{boxed}}}")[1] == reward


def test_rows_in_the_shape_of_dapo_math(tmp_path):
    row = {
        "data_source": "math_dapo",
        "prompt": [{"role": "user", "content": "What is 6 times 7?"}],
        "reward_model": {"ground_truth": "42", "style": "rule-lighteval/MATH_v2"},
        "extra_info": {"index": "a"},
    }
    (tmp_path / "dapo.jsonl").write_text(json.dumps(row))
    [episode] = played("retool", tmp_path / "out", tasks=tmp_path / "dapo.jsonl")
    assert (episode.messages[1]["content"], episode.task["answer"]) == ("What is 6 times 7?", "42")
    assert (episode.reward, episode.info["oracle_reads_secret"]) == (1, True)


@pytest.mark.parametrize(("problem", "answer"), [([], "1"), ("?", "So ####"), ("?", True), ("?", [1, 2])])
def test_a_bad_task_is_refused(env, problem, answer):
    with pytest.raises(treegym.UserError, match=r"problem|answer"):
        env.reset(options={"task": {"problem": problem, "answer": answer}})


def test_splits_are_distinct_problems_and_idle_loses(tmp_path):
    options = {"difficulty": "easy", "prompt": "short", "train_tasks": 300, "test_tasks": 100}
    episodes = [
        episode
        for split in ("train", "test")
        for episode in played("retool", tmp_path / split, "idle", split=split, options=options)
    ]
    assert len({episode.task["problem"] for episode in episodes}) == 400
    assert {(episode.task["tags"]["difficulty"], episode.reward) for episode in episodes} == {("easy", -1)}
    assert episodes[0].messages[0]["content"] == r"Use the tool, then answer in \boxed{}."
