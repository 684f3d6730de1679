"""The training benchmarks' environment. Every reply gets a different reward, so no group can be skipped."""

import asyncio
import random
import zlib

from treegym_sdk import Environment, Message, Observation, Step, Task, text_of, user


class Paced(Environment):
    def reset(self, task: Task, seed: int) -> Observation:
        self.seconds = self.options["seconds"] * random.Random(seed).uniform(0.5, 1.5)
        return Observation([user(task["prompt"])])

    async def step(self, message: Message) -> Step:
        await asyncio.sleep(self.seconds)
        return Step(reward=zlib.crc32(text_of(message).encode()) / 2**32, terminated=True)
