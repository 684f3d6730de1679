"""What a part records its results with."""

import json
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.gpu_check.report import FAILED, MISSED, NOT_RUN, NOTED, PASSED

T = TypeVar("T")

_WORST_FIRST = [FAILED, MISSED, PASSED, NOT_RUN, NOTED]


@dataclass(frozen=True)
class Results:
    """Rows are written at once, so that a crash loses none."""

    path: Path

    def begin(self, name: str) -> None:
        self._append({"name": name})

    def add(self, name: str, status: str, result: str) -> None:
        self._append({"name": name, "status": status, "result": result})

    def _append(self, row: dict[str, str]) -> None:
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)


class Check(logging.Handler):
    """One row of the report. It also takes treegym's warnings, since each tells of a fallback."""

    def __init__(self, targets_apply: bool) -> None:
        super().__init__(logging.WARNING)
        self.findings: list[tuple[str, str]] = []
        self._targets_apply = targets_apply

    def note(self, text: str) -> None:
        self.findings.append((NOTED, text))

    def not_run(self, reason: str) -> None:
        self.findings.append((NOT_RUN, reason))

    def holds(self, condition: bool, text: str) -> None:
        self.findings.append((PASSED, text) if condition else (FAILED, f"**{text}**"))

    def at_most(self, what: str, value: float, limit: float) -> None:
        """NaN never passes."""
        self.holds(value <= limit, f"{what} {value:.2g} (limit {limit:.2g})")

    def target(self, met: bool, text: str) -> None:
        """A speed or memory target. These are for the full size on a GPU, and are only noted elsewhere."""
        if not self._targets_apply:
            self.note(text)
        else:
            self.findings.append((PASSED, text) if met else (MISSED, f"**{text}**"))

    def emit(self, record: logging.LogRecord) -> None:
        self.holds(False, f"Warning: {record.getMessage()}")


@dataclass(frozen=True)
class Checks:
    results: Results
    scratch: Path
    small: bool
    on_gpu: bool

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def model_folder(self) -> Path:
        """Written by the part `setup`, for the later stages."""
        return self.scratch / "model"

    def size(self, full: T, small: T) -> T:
        return small if self.small else full

    @contextmanager
    def check(self, name: str) -> Iterator[Check]:
        """One row of the report. An exception fails it, and the part goes on."""
        check, logger = Check(self.on_gpu and not self.small), logging.getLogger("treegym_trainer")
        self.results.begin(name)
        logger.addHandler(check)
        try:
            yield check
        except Exception as error:
            print(f"{name}:\n{traceback.format_exc()}", file=sys.stderr)
            check.holds(False, f"{type(error).__name__}: {error!s:.300}")
        finally:
            logger.removeHandler(check)
        status = min((status for status, _ in check.findings), key=_WORST_FIRST.index, default=FAILED)
        self.results.add(name, status, "; ".join(text for _, text in check.findings) or "It checked nothing.")
        self.results.begin(f'After "{name}"')
