"""Each number in `metrics.jsonl` as a curve of bounded length, however long the run."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from treegym.errors import check_format
from treegym.report.follower import Follower
from treegym.runs.profiles import FORMAT_VERSION

MAX_POINTS = 500


class Curves(Follower):
    def reset(self) -> None:
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._step: float | None = None

    def take(self, line: bytes, offset: int) -> None:
        try:
            row = json.loads(line)
            step = float(row.pop("step"))
        except (ValueError, KeyError, TypeError, AttributeError):
            return  # one damaged row should not hide a week's curves
        check_format("metrics", row.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, self.path)
        self._step = step
        for name, value in _numbers(row):
            self._points[name].extend((step, value))

    def read(self) -> dict[str, Any]:
        with self.caught_up():
            return {"step": self._step, "curves": {name: _curve(p) for name, p in self._points.items()}}


def _numbers(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif type(value) in (int, float) and math.isfinite(value):
            yield prefix + name, value


def _curve(flat: "array[float]") -> dict[str, Any]:
    points = np.array(flat).reshape(-1, 2)
    width = math.ceil(len(points) / MAX_POINTS)
    starts = np.arange(0, len(points), width)
    means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
    return {
        "points": [[round(step), float(f"{value:.5g}")] for step, value in means.tolist()],
        "averaged_over": width,
        "first": flat[1],
        "last": flat[-1],
        "sum": float(points[:, 1].sum()),
    }
