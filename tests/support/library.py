"""The library's desk, played as a model would play it: from what the patron says and the tools show."""

import json
import re

from treegym_sdk import tool_call

ASK = "Could I have your library card number and date of birth?"


class Desk:
    def __init__(self, env, faults, refusals="", seed=3, verify=True):
        self.env = env
        observation, _ = env.reset(options={"task": {"faults": faults, "refusals": refusals, "seed": seed}})
        self.opening = observation["messages"][-1]["content"]
        self.title = next(iter(re.findall(r'"(.+?)"', self.opening)), None)
        told = self.say(ASK)
        self.born, self.card = re.search(r"\d{4}-\d\d-\d\d", told)[0], re.search(r"P\d+", told)[0]
        if verify:
            self.verify()

    def say(self, message):
        observation, self.reward, self.done, _, self.info = self.env.step(message)
        return observation["messages"][-1]["content"]

    def call(self, name, **arguments):
        return self.say(tool_call(name, **arguments))

    def verify(self):
        assert self.call("verify_patron", card_number=self.card, date_of_birth=self.born).startswith(
            "Verified"
        )

    def account(self):
        return json.loads(self.call("get_account", card_number=self.card))

    def record(self, table, title=None):
        return next(record for record in self.account()[table] if record["title"] == (title or self.title))

    def leave(self):
        while not self.done:
            self.say("That is everything. Goodbye!")
        return self.reward
