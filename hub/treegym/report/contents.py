"""The data of a report, gathered from a run's folder. Each part has a budget, which keeps it under 20 MB."""

from collections.abc import Iterable
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from treegym.errors import UserError
from treegym.report.curves import Curves
from treegym.report.transcripts import Transcripts, size_in_page
from treegym.runs import episodes, profiles

TABLE_BUDGET = 4_000_000
_TREE_SEGMENTS = 2000
_PASS_POINTS = 256
_COLUMNS = (
    *("env", "task_id", "outcome", "signal", "mean_reward", "min_reward", "max_reward"),
    *("solved", "scored", "failed", "mean_turns", "idle_reward", "oracle_reward", "tags"),
)


class Contents:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._curves = Curves(directory / "metrics.jsonl")
        self._episodes = Transcripts(directory / episodes.FILE_NAME)
        self._samples = Transcripts(directory / "samples.jsonl")

    def stamp(self) -> str:
        """Changes whenever `read` would give something new."""
        names = (profiles.PROFILE, "run.json", self._curves.path.name, self._samples.path.name, "tree.json")
        found = [path.stat() for name in names if (path := self._directory / name).exists()]
        return "-".join(f"{stat.st_mtime_ns:x}.{stat.st_size:x}" for stat in found)

    def read(self) -> dict[str, Any]:
        if (self._directory / profiles.PROFILE).exists():
            return self._profile()
        run = self._optional("run.json", "run", ("kind", "config"))
        if run and run["kind"] == "profile":
            return {"kind": "starting", "directory": self._directory.name}
        if (run and run["kind"] == "train") or self._curves.path.exists():
            return self._training(run["config"] if run else {})
        found = "holds no profile and no training run" if self._directory.is_dir() else "is not a folder"
        raise UserError(
            f"{self._directory} {found}. Name the --out folder of `treegym profile` or `treegym train`."
        )

    def _profile(self) -> dict[str, Any]:
        profile = profiles.read_profile(self._directory)
        with self._episodes.caught_up() as file:
            table = _table(profiles.read_task_rows(self._directory))
            transcripts = self._episodes.choose(file, (tuple(row[:2]) for row in table["rows"]))
        return {
            "kind": "profile",
            **{
                key: profile[key]
                for key in ("model", "rollouts", "seed", "seconds", "complete", "planned", "episodes")
            },
            "model_on_tree": profile.get("model_on_tree"),
            "environments": [_trimmed(figures) for figures in profile["environments"]],
            "table": table,
            "transcripts": transcripts,
        }

    def _training(self, config: dict[str, Any]) -> dict[str, Any]:
        with self._samples.caught_up() as file:
            table = _table(self._samples.rows())
            transcripts = self._samples.choose(file, (tuple(row[:2]) for row in table["rows"]))
        if tree := self._optional("tree.json", "token tree", ("segments",)):
            tree["segments"] = tree["segments"][:_TREE_SEGMENTS]
        return {
            "kind": "training",
            "model": config.get("model", {}).get("name"),
            "names": [env.get("name") or "workflow" for env in config.get("envs", ())],
            "settings": config.get("train") or {},
            **self._curves.read(),
            "tree": tree,
            "table": table,
            "transcripts": transcripts,
        }

    def _optional(self, name: str, kind: str, keys: Iterable[str]) -> dict[str, Any] | None:
        path = self._directory / name
        return profiles.read_record(path.read_bytes(), kind, path, keys) if path.exists() else None


def _table(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Rows as lists, taken in turn from each environment and each kind of task, until the budget is spent."""
    kinds: dict[tuple[Any, ...], list[tuple[int, list[Any]]]] = {}
    sizes: dict[tuple[Any, ...], int] = {}
    count = 0
    for count, row in enumerate(rows, 1):
        kind = (not row["signal"], row["env"], str(row.get("outcome")), bool(row["failed"]))
        if sizes.get(kind, 0) < TABLE_BUDGET:
            values = [_rounded(row.get(column)) for column in _COLUMNS]
            kinds.setdefault(kind, []).append((size := size_in_page(values), [*values, count]))
            sizes[kind] = sizes.get(kind, 0) + size
    chosen, spent = [], 0
    for size, values in filter(None, chain.from_iterable(zip_longest(*(kinds[k] for k in sorted(kinds))))):
        if (spent := spent + size) > TABLE_BUDGET:
            break
        chosen.append(values)
    return {"columns": [*_COLUMNS, "place"], "rows": chosen, "left_out": count - len(chosen)}


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _trimmed(figures: dict[str, Any]) -> dict[str, Any]:
    """Without the lists that grow with the run. The verdict's warnings name the first of those tasks."""
    figures = dict(figures)
    for key, names in (("floor", "wins"), ("ceiling", "losses")):
        figures[key] = figures[key] and figures[key] | {names: len(figures[key][names])}
    figures["shortcuts"] = [row | {"wins": len(row["wins"])} for row in figures.get("shortcuts", ())]
    for key in ("pass_at_k", "pass_all_k"):
        figures[key] = dict(list(figures[key].items())[:_PASS_POINTS])
    for key in ("components", "metrics", "tags"):
        figures[key] = figures[key][:500]
    return figures
