"""Our environments under TRL, verl and tinker-cookbook, each in a virtual environment of its own."""

import importlib.metadata
import json
import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.peers import peer_python
from tests.support.envs import write_env
from tests.support.tiny import tiny_model
from treegym.envs import registry
from treegym.envs.bundle import build_venv, make_bundle

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FLAKY = '''
from treegym_sdk import *

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
ADD = {"name": "add", "description": "Add", "parameters": SCHEMA}
failed = set()

class Env(Environment):
    """Two turns, a point for each. A call to `add` scores its argument instead."""

    def tasks(self, split):
        return [{"id": name} for name in ("fine", "broken", "once", "tools")]

    def reset(self, task, seed):
        self.id, self.turn = task["id"], 0
        return Observation([user("Go.")], [{"type": "function", "function": ADD}] * (self.id == "tools"))

    def step(self, message):
        import json
        if self.id == "broken" or (self.id == "once" and not failed):
            failed.add(self.id)
            raise RuntimeError("the ice broke")
        self.turn += 1
        for call in message.get("tool_calls", []):
            n = json.loads(call["function"]["arguments"])["n"]
            return Step([{"role": "tool", "tool_call_id": call["id"], "content": "Added."}], reward=n)
        return Step([user("Again.")], reward=1, terminated=self.turn == 2)
'''


def drive(python, name, folder):
    flaky = write_env(folder, "flaky", FLAKY)
    for env in ("frozenlake", flaky):  # built here, as those environments have no uv
        build_venv(make_bundle(registry.find(env)))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "hub", ROOT / "sandboxes"])),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TINKER_TELEMETRY": "0",
    }
    script = Path(__file__).with_name("drivers") / f"under_{name}.py"
    result = subprocess.run(
        [python, script, tiny_model(), flaky, folder],
        capture_output=True,
        text=True,
        env=os.environ | variables,
        cwd=folder,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def test_trl_takes_a_step_on_frozenlake(tmp_path):
    transformers = importlib.metadata.version("transformers")
    python = peer_python("trl", ["trl==1.20.0", f"transformers=={transformers}"], torch=True)
    result, errors = drive(python, "trl", tmp_path)

    assert result["changed"]
    assert result["log"]["rewards/reward/mean"] == 0
    first, second = result["sampled"]
    for row, (ids, mask) in enumerate(zip(result["completions"], result["masks"], strict=True)):
        assert [token for token, kept in zip(ids, mask, strict=True) if kept] == first[row] + second[row]
    *history, reply = result["messages"][
        : 1 + max(n for n, m in enumerate(result["messages"]) if m["role"] == "assistant")
    ]
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in history)
    assert result["text"] == f"{turns}<|im_start|>assistant\n{reply['content']}"

    assert result["failing"]["episode_reward"] == [2, None]
    assert result["failing"]["env_mask"][1] == [0]
    assert "the ice broke" in errors
    assert result["short"] == "context"
    assert "replaced the context" in result["replaced"]


def test_verl_plays_through_its_agent_loop_worker(tmp_path):
    undeclared = ["cachetools", "fastapi", "pillow", "uvicorn"]
    python = peer_python(
        "verl", ["verl==0.9.1", *undeclared], torch=True, skip=["wandb", "tensorboard", "pybind11"]
    )
    result, errors = drive(python, "verl", tmp_path)

    lake = result["lake"]
    assert lake["reward"] == 1
    assert lake["trained"] == lake["sampled"]
    assert set(lake["logprobs"]) == {-0.5}
    assert result["tools"]["reward"] == 6
    assert (result["once"]["reward"], result["once"]["failed_attempts"]) == (2, 1)
    assert "the ice broke" in errors
    assert "failed 3 times" in result["broken"]


def test_tinker_cookbook_plays_through_its_group_rollout(tmp_path):
    python = peer_python(
        "tinker", ["tinker-cookbook==0.8.1", "tinker==0.43.0"], torch=True, skip=["tml-renderers"]
    )
    result, _ = drive(python, "tinker", tmp_path)

    lake = result["lake"]
    assert lake["reward"] == 1
    assert lake["trained"] == lake["sampled"]
    assert result["tools"]["reward"] == 6
    assert '"name": "add"' in result["tools"]["prompts"][0]
    assert result["once"]["reward"] == 2
    assert "the ice broke" in result["once"]["errors"][0]
    assert (result["short"]["reward"], len(result["short"]["prompts"])) == (1, 1)
