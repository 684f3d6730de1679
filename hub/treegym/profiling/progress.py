"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from typing import Self

from rich import progress

from treegym.runs.episodes import Episode
from treegym.system.terminal import console

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self) -> None:
        stderr = console(stderr=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[scores]}", markup=False),
            console=stderr,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not stderr.is_terminal,
        )
        self._task = self._bar.add_task("", scores="")
        self._last_line = time.monotonic()
        self.begin("", 0)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def begin(self, title: str, total: int, done: int = 0) -> None:
        self._title, self._total, self._done = title, total, done
        self._scored, self._failed, self._sum = 0, 0, 0.0
        self._bar.reset(self._task, description=title, total=total, completed=done, scores="")

    def add(self, episode: Episode) -> None:
        self._done += 1
        if episode.reward is None:
            self._failed += 1
        else:
            self._scored, self._sum = self._scored + 1, self._sum + episode.reward
        if not self._bar.disable:
            self._bar.update(self._task, completed=self._done, scores=self._scores())
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            logger.info(f"{self._title}: {self._done:,} of {self._total:,} episodes, {self._scores()}")

    def _scores(self) -> str:
        reward = f"reward {self._sum / self._scored:.3f}" if self._scored else "no reward yet"
        return f"{reward}, {self._failed:,} failed" if self._failed else reward
