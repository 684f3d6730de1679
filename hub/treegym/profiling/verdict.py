"""One environment's statistics, as a few plain sentences. The first rule that applies gives the label."""

from typing import Any

from treegym.config.schema import SCRIPTED_POLICIES
from treegym.runs.estimates import differ

TOO_MANY_FAILURES = 0.1
GAMEABLE = 0.1
ENOUGH_SIGNAL = 0.15
MOSTLY = 0.8

HEADLINES = {
    "too_many_failures": "Too many failures",
    "gameable": "Gameable",
    "too_easy": "Too easy",
    "too_hard": "Too hard",
    "no_signal": "No signal",
    "undecided": "Too few rollouts to tell",
    "train": "Train on it",
}

_FAILURE_FIXES = {
    "server": "Check the model's server, or lower model.concurrency",
    "role": "Check the role's model and its server",
    "worker_hang": "Find what the environment waits for, or raise env.step_timeout",
}


def judge(stats: dict[str, Any], model: str) -> dict[str, Any]:
    findings = [
        finding for finding in (_failures(stats), _gameable(stats), _learnable(stats, model)) if finding
    ]
    label, sentences = findings[0]
    if label == "gameable" and findings[-1][0] == "train":
        sentences.append(findings[-1][1][0])
    return {
        "label": label,
        "headline": HEADLINES[label],
        "text": " ".join(sentences),
        "warnings": _warnings(stats, model),
    }


def judge_all(environments: list[dict[str, Any]]) -> dict[str, Any]:
    """The verdicts of several environments as one, under the worst of their labels."""
    verdicts = {stats["name"]: stats["verdict"] for stats in environments}
    label = min((verdict["label"] for verdict in verdicts.values()), key=list(HEADLINES).index)
    return {
        "label": label,
        "headline": HEADLINES[label],
        "text": " ".join(f"{name}: {verdict['text']}" for name, verdict in verdicts.items()),
        "warnings": [f"{name}: {text}" for name, verdict in verdicts.items() for text in verdict["warnings"]],
    }


def _failures(stats: dict[str, Any]) -> tuple[str, list[str]] | None:
    if stats["failed"] <= TOO_MANY_FAILURES * stats["episodes"]:
        return None
    cause = stats["failures"][0]["cause"]
    fix = _FAILURE_FIXES.get(cause, "Read `failure_detail` in episodes.jsonl and fix the cause")
    return "too_many_failures", [
        f"{stats['failed']:,} of {stats['episodes']:,} episodes got no reward, most often through "
        f"{cause!r}, so the other numbers may mislead.",
        f"{fix}; the same command then plays the failed episodes again.",
    ]


def _gameable(stats: dict[str, Any]) -> tuple[str, list[str]] | None:
    floor = stats["floor"]
    if not floor or (floor["success_rate"] or 0) < GAMEABLE:
        return None
    return "gameable", [
        f"A policy that does nothing solves {floor['success_rate']:.0%} of the tasks, "
        "so training can raise the reward by teaching the model to give up.",
        "Leave those tasks out or make their reward ask for more, and read any score against this floor.",
    ]


def _learnable(stats: dict[str, Any], model: str) -> tuple[str, list[str]]:
    success, signal = stats["success_rate"], stats["signal_fraction"]
    if success is None:
        return "undecided", ["No episode has been scored yet."]
    solves = f"The policy solves {success:.0%} of its episodes"
    if signal is None:
        return "undecided", [
            f"{solves}, but no task has two rewards to compare.",
            "Profile with --rollouts 4 or more to see whether there is anything to learn.",
        ]
    found = f"{solves}, and rewards differ between rollouts on {signal:.0%} of the tasks."
    if signal >= ENOUGH_SIGNAL:
        caveat = (
            [] if success else ["Only partial rewards differ, so check that they lead towards a solution."]
        )
        return "train", [found, *caveat, "Train with --from-profile to spend the samples on those tasks."]
    if model in SCRIPTED_POLICIES:
        advice = f"`{model}` is a script: profile a model to learn what there is to train."
    elif larger := [k for k, share in stats["signal_by_group_size"].items() if share >= 2 * ENOUGH_SIGNAL]:
        advice = f"Groups of {larger[0]} rollouts should differ often enough to train on."
    elif success >= MOSTLY:
        advice = "Try harder tasks or a smaller model."
    elif success <= 1 - MOSTLY:
        advice = "Try easier tasks, a stronger model, or a reward for partial progress."
    else:
        advice = "Each task nearly always ends the same way: try a higher temperature."
    return "too_easy" if success >= MOSTLY else "too_hard" if success <= 1 - MOSTLY else "no_signal", [
        found,
        advice,
    ]


def _warnings(stats: dict[str, Any], model: str) -> list[str]:
    floor, ceiling, behaviour = stats["floor"], stats["ceiling"], stats["behaviour"]
    warnings = []
    if floor and floor["wins"]:
        warnings.append(f"Doing nothing wins {_listed(floor['wins'], floor['tasks'])}")
    if ceiling and ceiling["losses"]:
        warnings.append(f"The oracle loses {_listed(ceiling['losses'], ceiling['tasks'])}")
    mean, idle = stats["mean_reward"], floor and floor["mean_reward"]
    if model != "idle" and mean is not None and idle is not None and idle > mean and differ(idle, mean):
        warnings.append(
            f"Doing nothing scores {idle:.3g}, above the policy's {mean:.3g}: training may learn it first."
        )
    for name, baseline in (("idle", floor), ("oracle", ceiling)):
        if baseline and baseline["failed"]:
            warnings.append(f"{baseline['failed']:,} {name} episodes failed; baselines.jsonl has the causes.")
    if (cut := behaviour["cut_reply_fraction"] or 0) >= 0.1:
        warnings.append(
            f"{cut:.0%} of replies reached the token limit. If they need more, raise --max-tokens."
        )
    if full := sum(row["episodes"] for row in stats["stop_reasons"] if row["reason"] == "context"):
        warnings.append(f"{full:,} episodes outgrew the model's context.")
    return warnings


def _listed(names: list[str], total: int, limit: int = 40) -> str:
    rest = f", and {len(names) - limit:,} more that profile.json lists" if len(names) > limit else ""
    return f"on {len(names):,} of {total:,} tasks: {', '.join(names[:limit])}{rest}."
