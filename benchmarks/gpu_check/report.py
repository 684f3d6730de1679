"""The report: one Markdown file with every result, and what each part logged."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

PASSED = "passed"
FAILED = "FAILED"
MISSED = "MISSED"
"""A speed or memory target, where the code itself is right."""
NOTED = "noted"
"""A fact or a measurement that has no target."""
NOT_RUN = "not run"

NO_GPU = "A GPU is present"
"""The check after whose failure no other is worth running."""

_LOG_CHARACTERS = 20_000


@dataclass(frozen=True)
class Part:
    name: str
    rows: list[dict[str, str]]
    """Each has a `name`, a `status` and a `result`."""
    log: str
    seconds: float

    @property
    def passed(self) -> bool:
        return not any(row["status"] in (FAILED, MISSED) for row in self.rows)


def summary(done: list[Part], pending: list[str], seconds: float) -> str:
    """The verdict, and the rows that a reader must not overlook."""
    counts = Counter(row["status"] for part in done for row in part.rows)
    verdict = "failed" if not all(part.passed for part in done) else "is unfinished" if pending else "passed"
    totals = ", ".join(f"{counts[status]} {status.lower()}" for status in (PASSED, FAILED, MISSED, NOT_RUN))
    lines = [f"The check {verdict} after {seconds:.0f} s: {totals}."]
    if pending:
        lines.append(f"These parts have not run: {', '.join(pending)}.")
    for part in done:
        lines += [
            f"- {row['status']}: {part.name}: {row['name']}: {_cell(row['result'])}"
            for row in part.rows
            if row["status"] in (FAILED, MISSED)
        ]
    return "\n".join(lines)


def write(path: Path, done: list[Part], pending: list[str], seconds: float) -> None:
    lines = ["# treegym GPU check", "", summary(done, pending, seconds) if done else "No part has finished."]
    for part in done:
        lines += ["", f"## {part.name} ({part.seconds:.0f} s)", "", "| Check | Status | Result |"]
        lines.append("| --- | --- | --- |")
        lines += [f"| {_cell(row['name'])} | {row['status']} | {_cell(row['result'])} |" for row in part.rows]
    for part in done:
        if log := part.log.strip():
            if len(log) > _LOG_CHARACTERS:  # the first error is often the cause of the last
                log = f"{log[: _LOG_CHARACTERS // 2]}\n[...]\n{log[-_LOG_CHARACTERS // 2 :]}"
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", log))])
            lines += ["", f"## Log of {part.name}", "", fence, log, fence]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _cell(text: str) -> str:
    return re.sub(r"[|<]", r"\\\g<0>", " ".join(text.split()))
