"""An environment whose outcomes a test chooses, and profiles of made-up episodes."""

import json

import treegym
from tests.support.envs import write_env
from treegym.config.schema import RunConfig
from treegym.profiling.summary import describe, task_row
from treegym.profiling.tally import Tally
from treegym.runs.episodes import Episode, StopReason, Turn
from treegym.runs.profiles import write_profile
from treegym_sdk import assistant, user
from treegym_sdk.manifest import Reward

COINS = """
import asyncio, os, random
from treegym_sdk import *

LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}

class Env(Environment):
    '''The oracle looks, then tosses, and wins with the task's chance `p`. Anything wins a `free` task.'''

    def tasks(self, split):
        return [
            {"id": f"{split}-{n}", "name": f"{split} coin {n}", "p": n % 3 / 2, "tags": {"p": n % 3 / 2}}
            for n in range(self.options["tasks"])
        ]

    def reset(self, task, seed):
        self.task, self.seed, self.looked = task, seed, False
        return Observation([system("Toss coins."), user(f"Here is {task['name']}.")], [LOOK])

    async def step(self, message):
        await asyncio.sleep(self.options["seconds"])
        if self.seed % 100 < self.options["fragile"] and not os.path.exists(self.options["mended_if"]):
            raise KeyError("the coin rolled away")
        if calls := message.get("tool_calls"):
            self.looked = True
            result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": self.task["name"]}
            return Step([result], metrics={"tool_errors": self.task["p"] == 0})
        lucky = text_of(message).startswith("toss") and random.Random(self.seed).random() < self.task["p"]
        reward = float(lucky or self.task.get("free", False))
        return Step([], reward, terminated=True, components={"coin": reward})

    def oracle(self):
        return f"toss {self.task['name']}" if self.looked else tool_call("look", at=self.task["name"])
"""
_OPTIONS = {"tasks": 6, "seconds": 0.0, "fragile": 0, "mended_if": ""}


def coins_env(folder, name="coins", source=COINS, manifest=""):
    options = "".join(f"[options.{key}]\ndefault = {json.dumps(value)}\n" for key, value in _OPTIONS.items())
    return write_env(folder, name, source, f"{manifest}\n{options}")


def quick_profile(*envs, **arguments):
    return treegym.profile(*envs, **{"model": "oracle", "runtime": "inline"} | arguments)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def made_up(task, rollout, reward, **fields):
    values = {
        "messages": [user(f"Task {task}"), assistant(f"Reply {rollout}")],
        "turns": [Turn(0, 1, reward or 0.0)],
        "stop_reason": StopReason.FAILED if reward is None else StopReason.TERMINATED,
        "failure": "server" if reward is None else None,
    }
    return Episode("made-up", str(task), {"question": task}, rollout, 0, reward=reward, **values | fields)


def profile_of(groups, directory=None, model="some-model", split="train", planned=None):
    """The profile of one list of rewards (or episodes) for each task, written to `directory` if given.

    With `planned`, it is an unfinished profile of that many tasks.
    """
    rollouts = max(map(len, groups))
    tally = Tally("made-up", rollouts, Reward())
    episodes = [
        item if isinstance(item, Episode) else made_up(task, rollout, item)
        for task, group in enumerate(groups)
        for rollout, item in enumerate(group)
    ]
    for episode in episodes:
        tally.add(episode)
    for task in range(len(groups), planned or 0):
        tally.expect(str(task), {"question": task})
    config = RunConfig(model=model, envs=[{"name": "made-up"}], profile={"rollouts": rollouts})
    profile = describe([tally], config, split, complete=not planned, seconds=1.0)
    if directory:
        directory.mkdir(exist_ok=True)
        write_profile(directory, profile, (task_row("made-up", task) for task in tally.played()))
        (directory / "episodes.jsonl").write_text("".join(json.dumps(e.to_record()) + "\n" for e in episodes))
    return profile
