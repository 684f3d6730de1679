import asyncio
import subprocess
import threading
import time

import psutil
import pytest

from tests.support.cli import COMMAND
from tests.support.envs import COUNTER, write_env
from tests.support.rollouts import Scripted, play_all
from treegym.errors import RunError
from treegym.models.base import ContextOverflow
from treegym.rollout.loop import FailureLimit
from treegym.runs.episodes import Episode


def faulty(folder, fault, manifest=""):
    """The counting environment, which runs `fault` in the second step of task 3."""
    source = COUNTER + (
        "import asyncio, os, random, sys, time\n"
        "Base, kept = Env, []\n"
        "class Env(Base):\n"
        "    async def step(self, message):\n"
        "        step = super().step(message)\n"
        "        if self.number == 3 and self.turn == 2:\n"
        f"            {fault}\n"
        "        return step\n"
    )
    return write_env(folder, "faulty", source, manifest)


def test_venv_and_inline_give_the_same_transcripts():
    options = {"is_slippery": True}
    venv, inline = (
        play_all("frozenlake", runtime=runtime, options=options) for runtime in ("venv", "inline")
    )
    assert [(e.messages, e.reward) for e in venv] == [(e.messages, e.reward) for e in inline]


@pytest.mark.parametrize("runtime", ["venv", "inline"])
def test_printing_cannot_corrupt_the_stream_or_stdout(runtime, tmp_path, capfd):
    project = faulty(tmp_path, 'print(\'{"id": 0, "result": 1}\', flush=True)')
    assert [episode.reward for episode in play_all(project, runtime=runtime)] == [3] * 8
    out, err = capfd.readouterr()
    assert out == "" and '"result": 1' in err


def test_no_key_reaches_a_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    episode = play_all(faulty(tmp_path, "step.messages = [user(str(dict(os.environ)))]"))[3]
    assert "PATH" in str(episode.messages) and "sk-secret" not in str(episode.messages)


@pytest.mark.parametrize(
    ("fault", "cause", "detail"),
    [
        ("1 / 0", "environment_error", "ZeroDivisionError"),
        ("sys.exit(3)", "environment_error", "SystemExit"),
        ("step = None", "environment_error", "must return a treegym_sdk.Step"),
        ("step.done = True", "environment_error", "no field 'done'"),
        ("raise asyncio.CancelledError", "environment_error", "CancelledError"),
        ("step.messages = ['hello']", "environment_error", "list of chat messages"),
        ("step.messages = [user('x' * (65 << 20))]", "environment_error", "limit of 64 MB"),
        ("step.reward = float('nan')", "bad_reward", "finite"),
        ("step.metrics = {'x': 'many'}", "bad_reward", "'x'"),
        ("os._exit(7)", "worker_crash", "exited with code 7"),
        ("os.abort()", "worker_crash", "env.py"),
        ("await asyncio.sleep(1000)", "worker_hang", "no answer to step()"),
        ("time.sleep(1000)", "worker_hang", "env.py"),
        ("kept.append(b'x' * (200 << 20)); time.sleep(1000)", "worker_memory", "worker_memory"),
        ("while True: print('x' * 100_000)", "worker_flood", "printed more than"),
    ],
)
def test_a_fault_fails_its_own_episode_and_no_neighbour(fault, cause, detail, tmp_path):
    limits = {"worker_hang": {"step_timeout": 1.5}, "worker_memory": {"worker_memory": "150MB"}}
    episodes = play_all(faulty(tmp_path, fault), workers=1, **limits.get(cause, {}))
    assert [episode.reward for episode in episodes] == [3, 3, 3, None, 3, 3, 3, 3]
    assert (episodes[3].failure, episodes[3].stop_reason) == (cause, "failed")
    assert detail in episodes[3].failure_detail


@pytest.mark.parametrize("field", ["max_turns='5'", "info=None", "tools=None"])
def test_a_malformed_observation_fails_its_episode_and_not_the_run(field, tmp_path):
    source = COUNTER.replace('{self.number}.")]', '{self.number}.")], ' + field)
    (episode,) = play_all(write_env(tmp_path, "odd", source), limit=1, runtime="inline")
    assert episode.failure == "environment_error" and field.partition("=")[0] in episode.failure_detail


def test_long_tasks_are_checked_in_calls_that_fit_the_stream(tmp_path, monkeypatch):
    monkeypatch.setattr("treegym_sdk.protocol.MAX_LINE_BYTES", 100_000)
    monkeypatch.setattr("treegym.tasks.splits._BYTES_PER_CALL", 25_000)
    tasks = [{"number": n, "text": "é" * 1000} for n in range(40)]
    episodes = play_all(write_env(tmp_path, "wordy"), tasks=tasks, limit=40, runtime="inline")
    assert [episode.task["number"] for episode in episodes] == list(range(40))


def test_a_crash_that_does_not_come_back_costs_no_episode(tmp_path):
    once = str(tmp_path / "once")
    project = faulty(tmp_path, f"os.path.exists({once!r}) or (os.mkdir({once!r}), os._exit(1))")
    episodes = play_all(project, Scripted(lambda request: "3"), lockstep=True)
    assert [(episode.reward, len(episode.turns)) for episode in episodes] == [
        (3 * (n == 3), 3) for n in range(8)
    ]


def test_a_queue_of_slow_steps_is_not_a_hang(tmp_path):
    source = COUNTER.replace("self.turn += 1", "self.turn += 3; __import__('time').sleep(0.1)")
    episodes = play_all(write_env(tmp_path, "slow", source), rollouts=4, workers=1, step_timeout=2)
    assert [episode.usage["environment"].calls for episode in episodes] == [4] * 32


def test_an_import_error_reaches_the_user_with_the_fix(tmp_path):
    with pytest.raises(RunError, match=r"(?s)env\.py.*No module named 'pydantic'.*`runtime` extra"):
        play_all(write_env(tmp_path, "needy", "import pydantic"))


def test_a_context_that_outgrows_the_model_is_scored_no_higher_than_a_wrong_answer(tmp_path):
    def answer(request):
        if len(request.messages) > 1:
            raise ContextOverflow
        return "no"

    source = COUNTER + "    def finish(self, reason): return Step(reward=5, metrics={reason: 1})\n"
    (episode,) = play_all(
        write_env(tmp_path, "long", source, "[reward]\nfailure = -1"), Scripted(answer), limit=1
    )
    assert (episode.stop_reason, episode.reward, episode.success) == ("context", -1, False)
    assert episode.metrics == {"context": 1}


def test_a_replaced_context_is_what_the_next_turn_sees(tmp_path):
    model = Scripted(lambda request: "x")
    episode = play_all(faulty(tmp_path, "step.replace_context = True"), model, limit=4, concurrency=1)[3]
    seen = [request.messages for request in model.requests[-3:]]
    assert [len(messages) for messages in seen] == [1, 3, 1]
    assert [episode.messages[turn.start : turn.index] for turn in episode.turns] == seen
    assert Episode.from_record(episode.to_record()) == episode


def test_role_functions_that_block_do_not_queue_behind_each_other(tmp_path):
    source = COUNTER + (
        "    async def step(self, message):\n"
        "        return Step(reward=float(text_of(await self.host.chat('judge', []))), terminated=True)\n"
    )
    everyone = threading.Barrier(40, timeout=60)  # more than an executor's threads
    project = write_env(tmp_path, "judged", source, "[roles.judge]")
    roles = {"judge": lambda messages: str(everyone.wait())}
    episodes = play_all(project, rollouts=5, roles=roles, runtime="inline")
    assert {episode.reward for episode in episodes} == set(range(40))


def test_lockstep_batches_do_not_depend_on_timing(tmp_path):
    source = COUNTER + (
        "import asyncio, random\nBase = Env\nclass Env(Base):\n"
        "    async def step(self, message):\n"
        "        await asyncio.sleep(random.random() / 50)\n"
        "        done = super().step(message).terminated or self.number % 3 == 0\n"
        "        return Step([user('.')], terminated=done)\n"
    )

    def batches(workers):
        rounds, batch = [], []

        def hand_over():
            rounds.append(batch.copy())
            batch.clear()

        async def answer(request):
            if not batch:
                asyncio.get_running_loop().call_soon(hand_over)
            batch.append((request.group, request.seed))
            await asyncio.sleep(0.001)
            return "x"

        project = write_env(tmp_path, "jittery", source)
        play_all(project, Scripted(answer), rollouts=2, lockstep=True, concurrency=10, workers=workers)
        return rounds

    first = batches(1)
    assert len(first[0]) == 10 and first == batches(3)


def test_workers_die_with_a_killed_host_even_when_stuck(tmp_path):
    started = tmp_path / "started"
    project = faulty(tmp_path, f"os.mkdir({str(started)!r}); 9 ** 9 ** 9")
    host = subprocess.Popen([*COMMAND, "profile", project, "--model", "oracle", "--out", tmp_path / "out"])
    while not started.exists() and host.poll() is None:
        time.sleep(0.05)
    children = psutil.Process(host.pid).children(recursive=True)
    host.kill()
    host.wait()
    _, left = psutil.wait_procs(children, timeout=10)
    assert children and all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def outcome(failure):
    return Episode("e", "t", {}, 0, 0, failure=failure, failure_detail="It broke.")


def test_failures_below_the_share_pass_even_when_some_come_first():
    limit = FailureLimit(0.2)
    for failure in ["server"] * 8 + [None] * 32:
        limit.add(outcome(failure))
    limit.check()
    limit.add(outcome("server"))
    with pytest.raises(RunError, match=r"9 of 41 failed: server \(9\).\nIt broke"):
        limit.check()


def test_a_late_outage_stops_a_long_run_soon():
    limit = FailureLimit(0.2)
    for _ in range(50_000):
        limit.add(outcome(None))
    with pytest.raises(RunError, match="server"):
        for _ in range(400):
            limit.add(outcome("server"))


@pytest.mark.parametrize("waits", ["time.sleep(0.3)", "asyncio.sleep(0.3)"])
def test_a_step_that_blocks_its_neighbours_is_pointed_out_once(waits, tmp_path, capsys):
    blocks = waits.startswith("time")
    source = COUNTER + (
        f"    {'' if blocks else 'async '}def step(self, message):\n"
        f"        {'' if blocks else 'await '}{waits}\n"
        "        return Step(reward=1, terminated=True)\n"
        "import asyncio, time\n"
    )
    episodes = play_all(write_env(tmp_path, "sleepy", source), "idle", rollouts=3, workers=2)
    assert [episode.reward for episode in episodes] == [1] * 24
    assert capsys.readouterr().err.count("make it `async`") == blocks
