"""Everything that a step leaves behind: its episodes, its row, the trackers' copies, and the live report."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from treegym.trainer_api import write_json, write_report, write_whole
from treegym_trainer.algorithms.scoring import Group, Sample, has_signal
from treegym_trainer.config import TrainConfig
from treegym_trainer.records.checkpoints import Position
from treegym_trainer.records.journal import EPISODES, EVALUATIONS, Journal
from treegym_trainer.records.metrics import Row, summarize, summarize_evaluation
from treegym_trainer.records.progress import show_progress
from treegym_trainer.records.trackers import TRACKERS, Log
from treegym_trainer.records.tree_json import draw_tree

_REPORT_SECONDS = 20
_GROUPS_SHOWN = 8


class Recorder:
    def __init__(
        self, directory: Path, config: TrainConfig, journal: Journal, logs: Sequence[Log], tokenizer: Any
    ) -> None:
        self._directory = directory
        self._config = config
        self._journal = journal
        self._logs = logs
        self._tokenizer = tokenizer
        self._unshown: tuple[int, list[Group], list[Sample]] | None = None
        self._report_due = 0.0
        self.sync = journal.sync

    def add_step(
        self,
        step: int,
        played: list[Group],
        minibatches: list[list[Sample]],
        metrics: Row,
        seconds: tuple[float, float],
    ) -> Row:
        """Store the episodes and give the step's row. `seconds` are those of sampling and of the update."""
        samples = list(chain.from_iterable(minibatches))
        row: Row = {
            "format_version": 1,
            "step": step,
            **summarize(played, len(self._config.envs) > 1),
            **metrics,
        }
        if step <= self._config.train.warm_steps:
            row |= {"stage": "warm_start", "reward": None, "success": None}  # they would be the teacher's
        else:
            self._journal.add_episodes(EPISODES, chain.from_iterable(played))
            row["staleness"] = max((step - 1 - sample.trace.version for sample in samples), default=0)
        self._unshown = step, played, samples
        speed = metrics["raw_tokens"] / sum(seconds)
        return row | {"sample_seconds": seconds[0], "update_seconds": seconds[1], "tokens_per_second": speed}

    def add_row(self, row: Row, evaluation: list[Group]) -> None:
        if evaluation:
            self._journal.add_episodes(EVALUATIONS, chain.from_iterable(evaluation))
            row = row | summarize_evaluation(evaluation, len(self._config.envs) > 1)
        self._journal.add_row(row)
        for log in self._logs:
            log(row)
        if time.monotonic() >= self._report_due:
            self.report()

    def report(self) -> None:
        if self._unshown:
            (step, played, samples), self._unshown = self._unshown, None
            shown = sorted(played, key=has_signal, reverse=True)[:_GROUPS_SHOWN]
            lines = (json.dumps(episode.to_record()) + "\n" for group in shown for episode in group)
            write_whole(self._directory / "samples.jsonl", "".join(lines))
            write_json(self._directory / "tree.json", draw_tree(step, samples, self._tokenizer))
        write_report(self._directory)
        self._report_due = time.monotonic() + _REPORT_SECONDS


@contextmanager
def open_recorder(
    directory: Path, config: TrainConfig, position: Position, tokenizer: Any
) -> Iterator[Recorder]:
    rows = position.step - (position.row is not None)
    journal = Journal(directory, position.sizes)
    with ExitStack() as stack:
        logs = [stack.enter_context(TRACKERS[name](directory, rows + 1)) for name in config.train.trackers]
        logs.append(stack.enter_context(show_progress(rows, config.train.last_step)))
        yield Recorder(directory, config, journal, logs, tokenizer)
