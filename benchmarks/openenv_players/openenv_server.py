"""treegym's own FrozenLake class behind OpenEnv's server. Run as `openenv_server.py PORT OPTIONS_JSON`."""

import json
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

from treegym_frozenlake.environment import FrozenLake
from treegym_sdk import assistant

PORT, OPTIONS = int(sys.argv[1]), json.loads(sys.argv[2])
NO_HOST: Any = None


class Reply(Action):
    text: str


class Seen(Observation):
    messages: list[dict[str, Any]]


class Lake(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int = 0, task: Any = None, **_: Any) -> Seen:
        self.lake = FrozenLake(OPTIONS, NO_HOST)
        return Seen(messages=self.lake.reset(task, seed).messages)

    def step(self, action: Reply, **_: Any) -> Seen:
        step = self.lake.step(assistant(action.text))
        return Seen(messages=step.messages, reward=step.reward, done=step.terminated or step.truncated)

    @property
    def state(self) -> State:
        return State()


class AsyncLake(Lake):
    """Overriding these saves the server a hop to a thread on every call."""

    async def reset_async(self, seed: int = 0, task: Any = None, **_: Any) -> Seen:
        return self.reset(seed, task)

    async def step_async(self, action: Reply, **_: Any) -> Seen:
        return self.step(action)


if __name__ == "__main__":
    app = create_app(AsyncLake, Reply, Seen, max_concurrent_envs=512)
    uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="critical", ws_per_message_deflate=False)
