from tests.support.envs import write_env
from tests.support.profiles import quick_profile

SUMS = """
from treegym_sdk import *

class Env(Environment):
    '''Any reply that holds the answer wins, so a list of numbers does.'''

    def tasks(self, split):
        return [{"number": n} for n in range(20)]

    def reset(self, task, seed):
        self.number = task["number"]
        return Observation([user(f"What is {self.number} + 1?")])

    def step(self, message):
        return Step(reward=float(str(self.number + 1) in text_of(message).split()), terminated=True)

    def oracle(self):
        return str(self.number + 1)
"""
DECLARED = """
    def shortcut_list(self):
        return " ".join(map(str, range(11)))

    def shortcut_echo(self):
        return str(self.number) if self.number < 4 else None
"""


def test_declared_shortcuts_are_played_where_they_apply(tmp_path):
    profile = quick_profile(write_env(tmp_path, "sums", SUMS + DECLARED), rollouts=1, out=tmp_path / "out")
    found = {row["name"]: (row["tasks"], row["failed"], row["success_rate"]) for row in profile["shortcuts"]}
    assert (found["list"], found["echo"]) == ((20, 0, 0.5), (4, 0, 0))
