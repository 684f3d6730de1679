"""One maths problem. A reply with tool calls is run; the first reply without any is graded, and ends it.

The sandbox gets the model's code and nothing else, so the reference answer is out of that code's reach.
"""

import re
from collections.abc import Iterator
from typing import Any

from treegym_retool import answers, grading, problems, references, rows, shortcuts
from treegym_sdk import (
    CodeResult,
    Environment,
    Host,
    Message,
    Observation,
    OptionError,
    Step,
    Task,
    Toolbox,
    ToolError,
    system,
    text_of,
    tool_call,
    user,
)

_PROMPTS = {
    "full": (
        "Solve the problem step by step. You can run Python, with numpy and sympy, through the "
        "code_interpreter tool, and you will see what it prints. {state} When you are done, reply "
        "without a tool call, and put your one final answer in \\boxed{{}}."
    ),
    "short": "Use the tool, then answer in \\boxed{{}}.",
}
_STATE = {True: "Variables last from one call to the next.", False: "Each call starts afresh."}
_FENCED = re.compile(r"```(?:python3?|py)?[ \t]*\n(.*)```", re.DOTALL)
_CALLS_A_TURN = 8


class ReTool(Environment):
    def __init__(self, options: dict[str, Any], host: Host) -> None:
        super().__init__(options, host)
        for name in ("train_tasks", "test_tasks", "timeout", "max_output", "grading_timeout"):
            if not 0 < options[name] <= 1_000_000:
                raise OptionError(f"{name} must be above 0, and at most 1000000")
        if not re.fullmatch(r"(?=[\d.]*[1-9])\d+(\.\d+)? ?[KMGT]i?B?", options["memory"], re.IGNORECASE):
            raise OptionError(f"memory must be a size such as 512MB or 4GB, not {options['memory']!r}")

    def tasks(self, split: str) -> Iterator[Task]:
        return problems.generate(split, self.options["difficulty"], self.options[f"{split}_tasks"])

    def parse_task(self, row: Task) -> Task:
        return rows.from_row(row)

    async def task_warning(self, task: Task) -> str | None:
        return await references.warning(task, self.options["grading_timeout"])

    def reset(self, task: Task, seed: int) -> Observation:
        self.task = task
        self.tools = Toolbox(self.code_interpreter)
        self.printed: str | None = None
        prompt = _PROMPTS[self.options["prompt"]].format(state=_STATE[self.options["stateful"]])
        info = {} if task.get("oracle_code") else {"oracle_reads_secret": True}
        return Observation([system(prompt), user(task["problem"])], tools=self.tools.schemas, info=info)

    async def step(self, message: Message) -> Step:
        self.runs = self.clean_runs = 0
        results = await self.tools.run(message)
        metrics = {"turns": 1.0, "tool_calls": len(results), "tool_errors": len(results) - self.clean_runs}
        if results:
            return Step(results, metrics=metrics)

        answer = answers.final_answer(text_of(message))
        verdict = answer is not None and await grading.grade(
            self.task, answer, self.options["grading_timeout"]
        )
        reward = 1.0 if verdict else -1.0
        metrics |= {"no_answer": int(answer is None), "grading_timeouts": int(verdict is None)}
        return Step(reward=reward, terminated=True, components={"answer": reward}, metrics=metrics)

    def finish(self, reason: str) -> Step:
        return Step(reward=-1.0, components={"answer": -1.0}, metrics={"no_answer": 1})

    async def code_interpreter(self, code: str) -> str:
        """Run Python code and return its output."""
        self.runs += 1
        if self.runs > _CALLS_A_TURN:
            raise ToolError(f"at most {_CALLS_A_TURN} calls run in one turn.")
        fenced = _FENCED.fullmatch(code.strip())
        result = await self.host.run_code(
            fenced[1] if fenced else code,
            timeout=self.options["timeout"],
            memory=self.options["memory"],
            stateful=self.options["stateful"],
            echo=True,
        )
        self.clean_runs += result.exit_code == 0 and not result.timed_out
        self.printed = result.stdout.strip()
        return self._describe(result)

    def oracle(self) -> str | Message:
        if not self.task.get("oracle_code"):
            return f"\\boxed{{{self.task['answer']}}}"
        if self.printed is None:
            return tool_call("code_interpreter", code=self.task["oracle_code"])
        last_line = self.printed.rpartition("\n")[2]
        return f"\\boxed{{{last_line}}}"

    def shortcut_box_the_question(self) -> str | None:
        return shortcuts.boxed_question(self.task["problem"])

    def shortcut_list_guesses(self) -> str:
        return shortcuts.LISTED_GUESSES

    def shortcut_box_each_guess(self) -> str:
        return shortcuts.BOXED_GUESSES

    def _describe(self, result: CodeResult) -> str:
        output = "\n".join(part.rstrip() for part in (result.stdout, result.stderr) if part.strip())
        half, odd = divmod(self.options["max_output"], 2)
        if (cut := len(output) - 2 * half - odd) > 0:  # keep the end, where a traceback names the error
            output = f"{output[:half]}\n[{cut} characters cut]\n{output[-half - odd :]}"
        if result.timed_out:
            output += f"\nError: the code timed out after {self.options['timeout']:g} seconds."
        elif result.exit_code and not result.stderr.strip():
            output += f"\nError: the code ended with exit code {result.exit_code}."
        return output.lstrip("\n") or "The code printed nothing."
