"""Episodes of a set length. Every reply gets a different reward, so that every step makes an update."""

import random
import zlib
from string import ascii_lowercase

from treegym_sdk import Environment, Message, Observation, Step, Task, text_of, user


class Filler(Environment):
    def tasks(self, split: str) -> list[Task]:
        return [{"id": f"{split}-{number}"} for number in range(8)]

    def reset(self, task: Task, seed: int) -> Observation:
        self.turns = 0
        return Observation([self._words(task["id"])])

    def step(self, message: Message) -> Step:
        self.turns += 1
        reward = zlib.crc32(text_of(message).encode()) / 2**32
        if self.turns == 4:
            return Step(reward=reward, terminated=True)
        return Step([self._words(text_of(message))], reward=reward)

    def _words(self, seed: str) -> Message:
        letters = random.Random(seed).choices(ascii_lowercase, k=self.options["words"])
        return user("".join(f" {letter}" for letter in letters))
