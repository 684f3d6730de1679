"""The host benchmark's environment: a long system prompt, and a new observation in every turn."""

import random

from treegym_sdk import Environment, Message, Observation, Step, Task, system, user


class LongEpisodes(Environment):
    def reset(self, task: Task, seed: int) -> Observation:
        self.words, self.left = self.options["words"].split(), int(task["turns"])
        self.random, self.flood = random.Random(seed), int(task["flood"])
        opening = [self._text(random.Random(0), "system_words"), self._text(random.Random(str(task["id"])))]
        return Observation([system(opening[0]), user(opening[1])])

    def step(self, message: Message) -> Step:
        self.left -= 1
        if not self.left:
            return Step(reward=self.random.random(), terminated=True)
        text = self._text(self.random)
        return Step([user(text * (1 + self.flood // len(text)))])

    def _text(self, source: random.Random, length: str = "observation_words") -> str:
        return " ".join(source.choices(self.words, k=self.options[length]))
