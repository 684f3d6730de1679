import errno
import json
import signal
import subprocess
import time

import pytest

import treegym
from tests.support.cli import COMMAND
from tests.support.profiles import COINS, coins_env, quick_profile, rows_of
from treegym.system.jsonl import Appender

SLOW = {"options": {"tasks": 30, "seconds": 0.02}}


@pytest.fixture
def coins(tmp_path):
    return coins_env(tmp_path)


def results(out):
    return sorted(
        (row["task_id"], row["rollout"], row["seed"], row["reward"])
        for row in rows_of(out / "episodes.jsonl")
    )


def stopped(coins, out, how, after):
    """Run the command until it has written `after` episodes, then send it the signal."""
    flags = "--model oracle --runtime inline --option tasks=30 --option seconds=0.02 --set concurrency=1"
    path = out / "episodes.jsonl"
    with subprocess.Popen(
        [*COMMAND, "profile", coins, *flags.split(), "--out", out], stderr=subprocess.PIPE, text=True
    ) as process:
        while not path.exists() or path.read_bytes().count(b"\n") < after:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(how)
        return process.stderr.read(), process.wait()


def test_kill_half_way_through_a_line_loses_and_doubles_nothing(coins, tmp_path):
    out = tmp_path / "out"
    for after in (5, 20):
        assert stopped(coins, out, signal.SIGKILL, after)[1] == -signal.SIGKILL
        whole_lines = (out / "episodes.jsonl").read_bytes()[:-40].rpartition(b"\n")[0]
        with (out / "episodes.jsonl").open("r+b") as file:
            file.truncate(file.seek(-40, 2))
    resumed, unbroken = (
        quick_profile(coins, out=out, **SLOW),
        quick_profile(coins, out=tmp_path / "whole", **SLOW),
    )
    assert (out / "episodes.jsonl").read_bytes().startswith(whole_lines)
    assert results(out) == results(tmp_path / "whole")
    for key in ("episodes", "mean_reward", "interval", "pass_at_k", "floor", "ceiling"):
        assert resumed[key] == unbroken[key]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_partial_profile(coins, tmp_path, how):
    out = tmp_path / "out"
    errors, code = stopped(coins, out, how, after=6)
    assert code == 128 + how and "To resume" in errors and "Traceback" not in errors
    partial = json.loads((out / "profile.json").read_text())
    assert not partial["complete"] and partial["episodes"] == len(results(out)) < partial["planned"] == 120
    assert (out / "report.html").exists() and rows_of(out / "tasks.jsonl")


def test_failed_episodes_are_tried_again_and_never_doubled(coins, tmp_path):
    out, options = tmp_path / "out", {"tasks": 20, "fragile": 10, "mended_if": str(tmp_path / "mended")}
    first = quick_profile(coins, out=out, options=options)
    assert first["failed"] > 0 and "the coin rolled away" in first["failures"][0]["detail"]
    # Every episode of this run fails, and yet the profile as a whole is within the limit.
    assert quick_profile(coins, out=out, options=options)["failed"] == first["failed"]
    assert len(rows_of(out / "episodes.jsonl")) == 80
    (tmp_path / "mended").touch()
    mended = quick_profile(coins, out=out, options=options)
    assert (mended["episodes"], mended["failed"], mended["ceiling"]["failed"]) == (80, 0, 0)
    assert len(results(out)) == len(set(results(out))) == 80


def test_a_kill_between_a_second_try_and_the_tidying_up(coins, tmp_path):
    out = tmp_path / "out"
    quick_profile(coins, out=out)
    path = out / "episodes.jsonl"
    text, failed = (
        path.read_text(),
        rows_of(path)[0] | {"reward": None, "stop_reason": "failed", "failure": "server"},
    )
    path.write_text(f"{json.dumps(failed)}\n{text}")
    assert quick_profile(coins, out=out)["failed"] == 0
    assert path.read_text() == text


def test_a_run_of_only_failures_stops_and_does_not_block_the_corrected_one(coins, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(treegym.RunError, match="the coin rolled away"):
        quick_profile(coins, out=out, options={"fragile": 100})
    assert json.loads((out / "profile.json").read_text())["verdict"]["label"] == "too_many_failures"
    assert quick_profile(coins, out=out, limit=2)["failed"] == 0
    assert len(results(out)) == 8


def test_a_full_disk_is_named_and_the_run_resumes(coins, tmp_path, monkeypatch):
    out, room, append = tmp_path / "out", iter(range(10)), Appender.append

    def fill_up(self, record):
        if next(room, None) is None:
            self._file.write(b'{"format_ver')
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, record)

    with monkeypatch.context() as patch, pytest.raises(treegym.RunError, match="disk is full"):
        patch.setattr(Appender, "append", fill_up)
        quick_profile(coins, out=out, settings={"profile.baselines": False})
    assert quick_profile(coins, out=out)["episodes"] == len(set(results(out))) == 24


def test_tasks_that_changed_are_refused_and_nothing_is_lost(coins, tmp_path):
    out = tmp_path / "out"
    quick_profile(coins, out=out, runtime="venv")
    before = [(out / name).read_bytes() for name in ("episodes.jsonl", "profile.json")]
    coins_env(tmp_path, source=COINS.replace("coin {n}", "medal {n}"))
    with pytest.raises(treegym.UserError, match="tasks of coins have changed"):
        quick_profile(coins, out=out, runtime="venv")
    assert [(out / name).read_bytes() for name in ("episodes.jsonl", "profile.json")] == before
