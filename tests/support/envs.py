import json
import textwrap
from pathlib import Path

COUNTER = '''
from treegym_sdk import *

class Env(Environment):
    """Say the task's number to win. Three turns, a point for each right answer."""

    def tasks(self, split):
        return [{"id": f"{split}-{n}", "number": n} for n in range(8)]

    def reset(self, task, seed):
        self.number, self.turn = task["number"], 0
        return Observation([user(f"Say {self.number}.")])

    def step(self, message):
        self.turn += 1
        right = text_of(message) == str(self.number)
        return Step([user("Again.")], reward=float(right), terminated=self.turn == 3)

    def oracle(self):
        return str(self.number)
'''


def write_env(folder, name, source=COUNTER, manifest="", requires=()):
    """Write a package whose environment is the class `Env` of `source`, and return its folder."""
    project = Path(folder) / name
    module = "treegym_" + name.replace("-", "_")
    (project / module).mkdir(parents=True, exist_ok=True)
    (project / module / "__init__.py").write_text("")
    (project / module / "env.py").write_text(textwrap.dedent(source))
    (project / module / "treegym.toml").write_text(
        f'format_version = 1\nname = "{name}"\nentry = "{module}.env:Env"\n{textwrap.dedent(manifest)}'
    )
    (project / "pyproject.toml").write_text(
        textwrap.dedent(f"""
            [build-system]
            requires = ["hatchling"]
            build-backend = "hatchling.build"

            [project]
            name = "treegym-{name}"
            version = "0.1.0"
            optional-dependencies = {{ runtime = {json.dumps(list(requires))} }}
            entry-points = {{ "treegym.environments" = {{ {name} = "{module}" }} }}
        """)
    )
    return project
