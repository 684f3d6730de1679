"""Which episodes a report shows. They fit a budget of bytes, and the report says what did not."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO

from treegym.errors import check_format
from treegym.report.follower import Follower
from treegym.runs.episodes import FORMAT_VERSION, Episode
from treegym.runs.estimates import differ
from treegym_sdk import Message
from treegym_sdk.messages import text_of

BUDGET = 10_000_000
MAX_EPISODES = 4000
_TEXT_LIMIT = 12_000
_MESSAGE_LIMIT = 300

TaskKey = tuple[str, str]


def size_in_page(value: Any) -> int:
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 5 * text.count("<") + 1


@dataclass(slots=True)
class Extremes:
    """One task's rewards, and where in the file its best, its worst and a failed episode start."""

    scored: int = 0
    failed: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    worst: int | None = None
    best: int | None = None
    failure: int | None = None


class Transcripts(Follower):
    def reset(self) -> None:
        self.tasks: dict[TaskKey, Extremes] = {}
        self._count = 0
        self._first: list[tuple[TaskKey, int]] = []

    def take(self, line: bytes, offset: int) -> None:
        try:
            record = json.loads(line)
            version, key, reward = (
                record["format_version"],
                (record["env"], record["task_id"]),
                record["reward"],
            )
        except (ValueError, KeyError, TypeError):
            return  # `profile` refuses a damaged line; a report shows the rest
        check_format("episode", version, FORMAT_VERSION, self.path)
        self._count += 1
        if len(self._first) < MAX_EPISODES:
            self._first.append((key, offset))
        task = self.tasks.get(key) or self.tasks.setdefault(key, Extremes())
        if reward is None:
            task.failed, task.failure = task.failed + 1, offset
            return
        task.scored, task.total = task.scored + 1, task.total + reward
        if reward > task.most:
            task.most, task.best = reward, offset
        if reward <= task.least:
            task.least, task.worst = reward, offset

    def rows(self) -> list[dict[str, Any]]:
        """A task table for a run that has no `tasks.jsonl`."""
        return [
            {
                "env": env,
                "task_id": task_id,
                "signal": bool(task.scored) and differ(task.least, task.most),
                "scored": task.scored,
                "failed": task.failed,
                "mean_reward": task.total / task.scored if task.scored else None,
                "min_reward": task.least if task.scored else None,
                "max_reward": task.most if task.scored else None,
            }
            for (env, task_id), task in self.tasks.items()
        ]

    def choose(self, file: BinaryIO, keys: Iterable[TaskKey]) -> dict[str, Any]:
        """The extremes of each task in turn, then other rollouts. `episodes[i]` belongs to `keys[i]`."""
        places = {key: place for place, key in enumerate(keys)}
        batches = [
            (key, [offset for offset in (task.best, task.worst, task.failure) if offset is not None])
            for key in places
            if (task := self.tasks.get(key))
        ]
        batches += [(key, [offset]) for key, offset in self._first if key in places]
        texts, taken, spent = _Texts(), set[int](), 0
        episodes: dict[int, list[dict[str, Any]]] = {}
        for key, offsets in batches:
            fresh = [offset for offset in dict.fromkeys(offsets) if offset not in taken]
            known = len(texts.places)
            shown = [self._shown(file, offset, texts) for offset in fresh]
            spent += size_in_page(shown)
            if spent + texts.size > BUDGET or len(taken) + len(fresh) > MAX_EPISODES:
                texts.keep(known)
                break
            taken.update(fresh)
            episodes.setdefault(places[key], []).extend(shown)
        return {
            "episodes": episodes,
            "texts": list(texts.places),
            "file": self.path.name,
            "shown": len(taken),
            "left_out": self._count - len(taken),
            "tasks_left_out": len(self.tasks) - len(episodes),
        }

    def _shown(self, file: BinaryIO, offset: int, texts: "_Texts") -> dict[str, Any]:
        file.seek(offset)
        episode = Episode.from_record(json.loads(file.readline()), self.path)
        messages = [_message(message, texts) for message in _shortened(episode.messages)]
        skipped = len(episode.messages) - len(messages)
        for number, turn in enumerate(episode.turns):
            for index, extra in (
                (turn.index, {"reward": turn.reward, "cut": turn.finish_reason == "length"}),
                (turn.start, {"fresh": number > 0 and turn.start != episode.turns[number - 1].start}),
            ):
                place = index if index < _MESSAGE_LIMIT // 2 else index - skipped
                if place < len(messages) and (not skipped or place == index or place > _MESSAGE_LIMIT // 2):
                    messages[place] |= {name: value for name, value in extra.items() if value}
        return {
            "rollout": episode.rollout,
            "reward": episode.reward,
            "stop_reason": episode.stop_reason,
            "components": episode.components,
            "failure": episode.failure
            and f"{episode.failure}: {(episode.failure_detail or '')[-_TEXT_LIMIT:]}",
            "task": texts.add(json.dumps(episode.task, indent=2, ensure_ascii=False)),
            "messages": messages,
        }


class _Texts:
    """Each text once: a long system prompt opens every episode."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}
        self.size = 0

    def add(self, text: str) -> int:
        if (extra := len(text) - _TEXT_LIMIT) > 0:
            half = _TEXT_LIMIT // 2
            text = f"{text[:half]}\n[… {extra:,} characters left out …]\n{text[-half:]}"
        if text not in self.places:
            self.places[text] = len(self.places)
            self.size += size_in_page(text)
        return self.places[text]

    def keep(self, count: int) -> None:
        while len(self.places) > count:
            self.places.popitem()


def _shortened(messages: list[Message]) -> list[Message]:
    if (extra := len(messages) - _MESSAGE_LIMIT) <= 1:
        return messages
    half = _MESSAGE_LIMIT // 2
    return [*messages[:half], {"role": "…", "content": f"{extra:,} messages left out"}, *messages[-half:]]


def _message(message: Message, texts: _Texts) -> dict[str, Any]:
    shown: dict[str, Any] = {"role": str(message.get("role")), "text": texts.add(text_of(message))}
    if reasoning := message.get("reasoning_content"):
        shown["reasoning"] = texts.add(str(reasoning))
    if calls := message.get("tool_calls"):
        functions = [call.get("function") or {} for call in calls]
        shown["calls"] = [
            [texts.add(str(f.get(key) or "")) for key in ("name", "arguments")] for f in functions
        ]
    return shown
