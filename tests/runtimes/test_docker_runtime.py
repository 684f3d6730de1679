import contextlib
import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import treegym
from tests.support.cli import treegym as command
from tests.support.docker import containers_of, need_docker
from tests.support.envs import write_env
from treegym.config.schema import EnvSettings
from treegym.gym import ChatEnv
from treegym.runtimes.docker import DOCKERFILE
from treegym_sandboxes import SandboxError
from treegym_sandboxes.docker import base_image
from treegym_sandboxes.docker.engine import Engine
from treegym_sandboxes.docker.images import ImageRecipe, ensure_image

EVALUATOR = """
import importlib.util, os, time
from treegym_sdk import *

class Env(Environment):
    def tasks(self, split):
        return [{"id": "0"}]

    def reset(self, task, seed):
        return Observation([user("Ask.")])

    async def step(self, message):
        return Step([user(str(eval(text_of(message))))])
"""


@pytest.fixture
def engine():
    need_docker()
    with contextlib.closing(Engine()) as engine:
        yield engine


def ask(env, expression):
    return env.step(expression)[0]["messages"][-1]["content"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["frozenlake", "retool"])
def test_every_runtime_gives_the_same_transcripts(engine, name, tmp_path):
    transcripts = {}
    for runtime in ("inline", "venv", "docker"):
        out = tmp_path / runtime
        treegym.profile(name, model="oracle", runtime=runtime, limit=4, rollouts=2, seed=3, out=out)
        episodes = map(json.loads, (out / "episodes.jsonl").read_text().splitlines())
        transcripts[runtime] = {
            (each["task_id"], each["seed"]): (each["messages"], each["reward"]) for each in episodes
        }
    assert transcripts["inline"] == transcripts["venv"] == transcripts["docker"]
    assert len(transcripts["docker"]) == 8
    assert all(reward is not None for _, reward in transcripts["docker"].values())
    assert not containers_of(os.getpid())


@pytest.mark.slow
def test_a_worker_is_walled_in_with_only_its_dependencies(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("TREEGYM_TEST_SECRET", "swordfish")
    folder = write_env(tmp_path, "walled", EVALUATOR, 'skip_dependencies = ["six"]', ["python-dateutil"])
    with treegym.make(folder, runtime="docker") as env:
        env.reset()
        assert ask(env, "[bool(importlib.util.find_spec(n)) for n in ('dateutil', 'six')]") == "[True, False]"
        assert ask(env, "os.getuid(), 'swordfish' in str(os.environ), os.access('/tmp', os.W_OK)") == (
            "(65534, False, True)"
        )
        (container,) = containers_of(os.getpid())
        walls = engine.api.inspect_container(container)["HostConfig"]
    assert (walls["NetworkMode"], walls["ReadonlyRootfs"], walls["CapDrop"]) == ("none", True, ["ALL"])
    assert (walls["Memory"], walls["PidsLimit"], walls["Binds"]) == (4 << 30, 1024, None)
    assert not containers_of(os.getpid())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "expression", "said"),
    [
        ({"worker_memory": "128MB"}, "len(b'x' * (400 << 20))", "worker_memory"),
        ({"step_timeout": 8}, "time.sleep(600)", "in step"),
    ],
)
def test_a_lost_worker_is_explained_and_replaced(engine, tmp_path, setting, expression, said):
    settings = EnvSettings(name=str(write_env(tmp_path, "lost", EVALUATOR)), runtime="docker", **setting)
    with ChatEnv(settings, "train") as env:
        env.reset()
        with pytest.raises(treegym.EpisodeFailure, match=said):
            env.step(expression)
        env.reset()
        assert ask(env, "1 + 1") == "2"


@pytest.mark.slow
def test_an_environments_own_dockerfile_is_used_and_its_failure_shown(engine, tmp_path):
    folder = write_env(tmp_path, "own", EVALUATOR)
    (folder / "Dockerfile").write_text(DOCKERFILE + "ENV FLAVOUR=mint\n")
    with treegym.make(folder, runtime="docker") as env:
        env.reset()
        assert ask(env, "os.environ['FLAVOUR']") == "mint"
    for text, said in [
        (DOCKERFILE + "RUN echo $((6 * 7))nd && exit 1", "42nd"),
        ("FROM scratch", "ARG BASE_IMAGE"),
    ]:
        (folder / "Dockerfile").write_text(text)
        with pytest.raises(treegym.UserError, match=said):
            treegym.make(folder, runtime="docker")


@pytest.mark.slow
def test_an_image_is_built_once_for_each_content(engine, tmp_path, capsys):
    (tmp_path / "file").write_text(uuid.uuid4().hex)
    recipe = ImageRecipe(
        "once", "ARG BASE_IMAGE=python:3\nFROM $BASE_IMAGE\nCOPY source /s", {"": tmp_path}, ()
    )
    with ThreadPoolExecutor(2) as threads:
        (tag,) = set(threads.map(ensure_image, [engine] * 2, [recipe] * 2))
    assert capsys.readouterr().err.count("Building") == 1
    (tmp_path / "file").write_text(uuid.uuid4().hex)
    changed = ensure_image(engine, recipe)
    assert changed != tag
    for image in (tag, changed):
        engine.api.remove_image(image)


@pytest.mark.slow
def test_a_base_that_cannot_be_pulled(engine, monkeypatch, capsys):
    monkeypatch.setenv("TREEGYM_BASE_IMAGE", "local")
    local = base_image.choose_base(engine.api, "")
    monkeypatch.setattr(engine.api, "pull", lambda *_, **__: [{"error": "no route"}])
    monkeypatch.setenv("TREEGYM_BASE_IMAGE", "python:0-chosen")
    with pytest.raises(SandboxError, match="python:0-chosen could not be pulled: no route"):
        base_image.choose_base(engine.api, "python:0")
    monkeypatch.delenv("TREEGYM_BASE_IMAGE")
    assert base_image.choose_base(engine.api, "python:0") == local
    assert "stands in for python:0" in capsys.readouterr().err
    # As on first use, when the daemon has neither image.
    answers = iter([None, None, "imported"])
    monkeypatch.setattr(base_image, "image_id", lambda *_: next(answers))
    assert base_image.choose_base(engine.api, "python:0") == local
    assert "could not be pulled (no route)" in capsys.readouterr().err


def test_without_a_daemon_the_command_says_what_to_do(tmp_path):
    arguments = [
        "profile",
        "frozenlake",
        "--model",
        "oracle",
        "--runtime",
        "docker",
        "--out",
        tmp_path / "out",
    ]
    said = command(*arguments, expect=2, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}).stderr
    assert "No Docker daemon answers" in said and "--runtime venv" in said
