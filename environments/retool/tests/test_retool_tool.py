"""The code interpreter, in the host's real sandbox."""

import json

import pytest

import treegym
from tests.support.cli import treegym as command
from tests.support.docker import need_docker
from tests.support.playing import played, say, transcripts
from tests.support.tiny import SMOL
from treegym_sdk import tool_call

TASK = {"task": {"problem": "What is 6 times 7?", "answer": "42"}}


@pytest.fixture(scope="module")
def shared_env():
    with treegym.make("retool", runtime="inline", options={"memory": "512MB", "max_output": 500}) as env:
        yield env


@pytest.fixture
def env(shared_env):
    shared_env.reset(options=TASK)
    return shared_env


def run(env, code):
    return say(env, tool_call("code_interpreter", code=code))[0]


def test_output_last_expressions_and_tracebacks_come_back(env):
    assert run(env, "x = 6\nprint(x)\nx * 7") == "6\n42"
    assert run(env, "```python\n6 * 7\n```") == "42"
    assert run(env, "x").endswith("NameError: name 'x' is not defined")
    assert "nothing" in run(env, "y = 1")
    assert "exit code 3" in run(env, "raise SystemExit(3)")
    assert say(env, r"\boxed{42}")[1:] == (1, True)


def test_output_and_memory_are_limited(env):
    output = run(env, "print('a' * 5000 + 'end')")
    assert len(output) < 550 and output.endswith("end") and "4503 characters cut" in output
    assert "memory" in run(env, "len(b'x' * (1 << 30))").lower()


def test_a_time_out_is_an_observation():
    with treegym.make("retool", runtime="inline", options={"timeout": 0.5}) as env:
        env.reset(options=TASK)
        assert "timed out after 0.5 seconds" in run(env, "while True: pass")
        assert say(env, r"\boxed{42}")[1] == 1


def test_state_lasts_for_one_episode():
    with treegym.make("retool", runtime="inline", options={"stateful": True}) as env:
        env.reset(options=TASK)
        run(env, "x = 6")
        assert run(env, "x * 7") == "42"
        env.reset(options=TASK)
        assert "NameError" in run(env, "x")


def test_each_call_of_a_turn_gets_its_own_result(env):
    good = tool_call("code_interpreter", code="1 + 1")["tool_calls"]
    bad = [
        {"function": {"name": "", "arguments": "{oops"}},
        {"function": {"name": "code_interpreter", "arguments": '{"code": 1}'}},
    ]
    observation, _, terminated, _, _ = env.step({"role": "assistant", "tool_calls": bad + good * 9})
    results = [message["content"][:6] for message in observation["messages"] if message["role"] == "tool"]
    assert (results, terminated) == (["Error:"] * 2 + ["2"] * 8 + ["Error:"], False)


def test_running_out_of_turns_loses_whatever_was_boxed(env):
    reply = tool_call("calculator") | {"content": r"\boxed{42}"}
    assert [say(env, reply)[1:] for _ in range(16)] == [(0, False)] * 15 + [(-1, True)]


def test_the_oracle_solves_every_kind_through_the_tool(tmp_path):
    episodes = played("retool", tmp_path, limit=54)
    assert len({episode.task["tags"]["kind"] for episode in episodes}) == 17
    for episode in episodes:
        assert (episode.reward, episode.messages[3]["content"]) == (1, episode.task["answer"])
        assert [episode.metrics[name] for name in ("turns", "tool_calls", "tool_errors")] == [2, 1, 0]


def test_the_oracle_copies_the_tool_and_not_the_reference(tmp_path):
    tasks = [TASK["task"] | {"oracle_code": code} for code in ("6 * 8", "1 / 0")]
    wrong, broken = played("retool", tmp_path, tasks=tasks)
    assert (wrong.messages[-1]["content"], wrong.reward) == (r"\boxed{48}", -1)
    assert broken.metrics["tool_errors"] == 1


@pytest.mark.parametrize("options", [{"memory": "lots"}, {"memory": "8MB"}, {"timeout": 0.0}])
def test_a_bad_option_is_refused(options, tmp_path):
    with pytest.raises(treegym.UserError, match=next(iter(options))):
        played("retool", tmp_path, options=options)


@pytest.mark.parametrize("runtime", ["venv", pytest.param("docker", marks=pytest.mark.slow)])
def test_runtimes_give_the_same_transcripts(runtime, tmp_path):
    if runtime == "docker":
        need_docker()
    task = TASK["task"] | {"answer": r"6 \cdot 7"}  # an expression, so that the verifier's process runs
    tasks = [task | {"oracle_code": code} for code in ("6 * 7", r"print('\\frac{84}{2}')", "1 / 0")]
    isolated = played("retool", tmp_path / runtime, runtime=runtime, tasks=tasks)
    assert [episode.reward for episode in isolated] == [1, 1, -1]
    assert transcripts(isolated) == transcripts(played("retool", tmp_path / "inline", tasks=tasks))


@pytest.mark.slow
def test_a_real_model_is_profiled_and_trained(tmp_path):
    small = {"max_tokens": 12, "options": {"difficulty": "easy", "prompt": "short", "test_tasks": 2}}
    episodes = played("retool", tmp_path / "profile", SMOL, runtime="venv", limit=2, **small)
    assert [episode.reward for episode in episodes] == [-1, -1]
    flags = "--steps 2 --batch 1 --rollouts 2 --max-tokens 12 --option prompt=short --option test_tasks=2"
    command("train", "retool", "--model", SMOL, *flags.split(), "--out", tmp_path / "run")
    rows = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [row["reward"] for row in rows if row["step"]] == [-1, -1]
