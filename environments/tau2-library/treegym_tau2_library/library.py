"""The library domain behind the tau2 adapter, with generated tasks and a scripted patron."""

from typing import Any

from tau2.data_model.tasks import Task as Tau2Task

from treegym_sdk import Host, Message, OptionError, Task
from treegym_tau2_airline import Domain, Tau2Environment
from treegym_tau2_library.generator import MAX_FAULTS, generate, read_row
from treegym_tau2_library.patron import ScriptedPatron
from treegym_tau2_library.scenario import spell_out

_TASK_VERSION = "library 1"
"""Goes up when a change to the generator, the catalogue or the policy alters what a listed task means."""


class Library(Tau2Environment):
    domain = Domain("treegym_tau2_library.domain", searches=("search_catalogue", "list_sessions"))
    counts_unheard_text = False

    def __init__(self, options: dict[str, Any], host: Host) -> None:
        super().__init__(options, host)
        if not 1 <= options["min_faults"] <= options["max_faults"] <= MAX_FAULTS:
            raise OptionError(f"choose 1 <= min_faults <= max_faults <= {MAX_FAULTS}")

    def tasks(self, split: str) -> list[Task]:
        sizes = range(self.options["min_faults"], self.options["max_faults"] + 1)
        return [
            task for task in generate(split, self.options["generator_seed"]) if len(task["faults"]) in sizes
        ]

    def parse_task(self, row: Task) -> Task:
        return read_row(row)

    def load(self, task: Task) -> Tau2Task:
        self._scenario = spell_out(task)
        return self._scenario.task

    def task_version(self) -> str:
        return _TASK_VERSION

    def default_user(self) -> ScriptedPatron:
        complaints = {matter.subject: matter.complaint for matter in self._scenario.matters}
        return ScriptedPatron(
            self._scenario.patron, complaints, self.environment.user_tools, self.user_caller
        )

    def winning_replies(self) -> list[str | Message]:
        *work, _ = super().winning_replies()
        outcomes = " ".join(matter.outcome for matter in self._scenario.matters)
        return [
            "I can help with that. What are your card number and date of birth?",
            *work,
            f"{outcomes} Is there anything else?",
        ]
