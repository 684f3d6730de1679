"""What a step's episodes add to its row of `metrics.jsonl`. Failed episodes are counted, and in no mean."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from treegym.trainer_api import Episode, StopReason
from treegym_trainer.algorithms.scoring import Group, has_signal, rewards, sampled_tokens, scored

Row = dict[str, Any]


def summarize(groups: Sequence[Group], by_environment: bool) -> Row:
    episodes = [episode for group in groups for episode in group]
    kept = scored(episodes)
    row = _outcomes(episodes, by_environment) | {
        "signal_fraction": _mean(has_signal(group) for group in groups if len(rewards(group)) > 1),
        "turns": _mean(len(episode.turns) for episode in kept),
        "reply_tokens": _mean(map(sampled_tokens, kept)),
        "out_of_context": sum(episode.stop_reason == StopReason.CONTEXT for episode in kept),
    }
    for name in sorted({name for episode in kept for name in episode.components}):
        row[f"component/{name}"] = _mean(episode.components.get(name, 0.0) for episode in kept)
    return row


def summarize_evaluation(groups: Sequence[Group], by_environment: bool) -> Row:
    outcomes = _outcomes([episode for group in groups for episode in group], by_environment)
    return {f"eval_{key}": value for key, value in outcomes.items()}


def _outcomes(episodes: Sequence[Episode], by_environment: bool) -> Row:
    row: Row = {
        "reward": _mean(rewards(episodes)),
        "success": _mean(bool(episode.success) for episode in scored(episodes)),
        "episodes": len(episodes),
        "failed": len(episodes) - len(scored(episodes)),
    }
    if by_environment:
        environments = defaultdict(list)
        for episode in episodes:
            environments[episode.env].append(episode)
        for name, own in environments.items():
            row |= {f"{key}/{name}": value for key, value in _outcomes(own, False).items()}
    return row


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
