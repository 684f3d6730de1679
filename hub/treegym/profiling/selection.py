"""The tasks that a profile says are worth training on. Tasks are matched by content."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treegym.config.schema import ModelSettings
from treegym.errors import UserError
from treegym.profiling.identity import content_hash, match
from treegym.runs.profiles import SAMPLING_KEYS, read_profile, read_task_rows
from treegym.tasks.splits import Task

# A few edited rows should not cost a new profile.
_ENOUGH_IN_COMMON = 0.9


@dataclass(frozen=True)
class Selection:
    mixed: list[Task]
    """Solved only sometimes, or with rewards that differ in another way."""
    others: list[Task]
    """The rest, with the tasks that the profile did not play."""
    warnings: list[str]


def check_profile(directory: Path, env_names: Iterable[str] = ()) -> dict[str, Any]:
    """Read a profile, and check that it covers these environments and has signal."""
    profile = read_profile(directory)
    profiled = {stats["name"]: stats for stats in profile["environments"]}
    chosen = []
    for name in env_names:
        if name not in profiled:
            raise UserError(
                f"{directory} is a profile of other tasks: of {', '.join(profiled)}, not of {name}. "
                f"Profile {name} first."
            )
        chosen.append(profiled[name])
    for stats in chosen or [profile]:
        if not stats["signal_fraction"]:
            cause = (
                "no task has two rewards" if stats["signal_fraction"] is None else "no task's rewards differ"
            )
            raise UserError(
                f"The profile in {directory} has no signal for {stats.get('name', 'training')}: {cause}. "
                "Profile with more --rollouts, other tasks or another model, or leave out --from-profile."
            )
    return profile


def select_tasks(
    directory: Path,
    env: str,
    tasks: Sequence[Task],
    model: ModelSettings,
    options: dict[str, Any] | None = None,
) -> Selection:
    """Split `tasks` by what the profile saw. `options` are the environment's, to be compared with its own."""
    profile = check_profile(directory, [env])
    stats = next(stats for stats in profile["environments"] if stats["name"] == env)
    rows = [row for row in read_task_rows(directory) if row["env"] == env]
    pairs = match(
        [(task.id, content_hash(task.id, task.data)) for task in tasks],
        [(row["task_id"], row["task_hash"]) for row in rows],
    )
    if len(pairs) < _ENOUGH_IN_COMMON * min(len(rows), len(tasks)):
        raise UserError(
            f"{directory} is a profile of other tasks: {len(pairs):,} of its {len(rows):,} (split "
            f"{stats['split']!r}) are among the {len(tasks):,} to train on. "
            "Profile the training split, with the same --tasks and --option as for training."
        )
    chosen = {place for place, row in pairs.items() if rows[row]["signal"] or rows[row]["outcome"] == "mixed"}
    if not chosen:
        raise UserError(
            f"The profile in {directory} has no signal on the {len(tasks):,} tasks to train on. "
            "Profile them with more --rollouts, or leave out --from-profile."
        )

    warnings = _differences(profile["model"], model)
    if options is not None and options != stats["options"]:
        warnings.append(
            f"The profile gave {env} the options {stats['options']}, and training gives {options}."
        )
    if len(pairs) < len(tasks):
        warnings.append(
            f"The profile covers {len(pairs):,} of {env}'s {len(tasks):,} tasks; the rest count as not mixed."
        )
    if not profile["complete"]:
        warnings.append("The profile is unfinished. Its own command resumes it.")
    return Selection(
        [task for place, task in enumerate(tasks) if place in chosen],
        [task for place, task in enumerate(tasks) if place not in chosen],
        warnings,
    )


def _differences(profiled: dict[str, Any], model: ModelSettings) -> list[str]:
    warnings = []
    if Path(profiled["name"]).resolve() != Path(model.name).resolve():
        warnings.append(
            f"The profile was made with the model {profiled['name']!r}, not {model.name!r}, "
            "so other tasks may be mixed now."
        )
    changed = [
        f"{key} was {profiled[key]!r:.60} and is {getattr(model, key)!r:.60}"
        for key in SAMPLING_KEYS
        if profiled[key] != getattr(model, key)
    ]
    if changed:
        warnings.append(f"The sampling settings differ from the profile's: {'; '.join(changed)}.")
    return warnings
