"""The episode record: one line of `episodes.jsonl`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from treegym.errors import UserError, check_format
from treegym.models.trace import Trace
from treegym.system.jsonl import read_lines
from treegym_sdk import Message

FORMAT_VERSION = 1
FILE_NAME = "episodes.jsonl"


class StopReason(StrEnum):
    TERMINATED = "terminated"
    TRUNCATED = "truncated"  # by the environment
    MAX_TURNS = "max_turns"
    CONTEXT = "context"
    FAILED = "failed"


@dataclass
class Turn:
    """One reply of the policy: it saw `messages[start:index]` and wrote `messages[index]`."""

    start: int
    index: int
    reward: float = 0.0
    finish_reason: str = "stop"
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    version: int | None = None


@dataclass
class Usage:
    """What the policy, a role or the environment spent. Seconds are the episode's time spent waiting."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0


@dataclass
class Episode:
    env: str
    task_id: str
    task: dict[str, Any]
    rollout: int
    seed: int
    messages: list[Message] = field(default_factory=list)
    """Everything said, in order. Where the context was replaced, the new one follows the old."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    reward: float | None = None
    """The sum over turns, or None if the episode failed."""
    success: bool | None = None
    stop_reason: StopReason = StopReason.FAILED
    components: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    usage: dict[str, Usage] = field(default_factory=dict)
    """Under `policy`, `environment` and `role:NAME`."""
    failure: str | None = None
    """A short cause, such as `worker_crash`, `worker_hang`, `environment_error`, `server` or `role`."""
    failure_detail: str | None = None
    traces: list[Trace] = field(default_factory=list, repr=False)
    """One for each turn, when the policy gives token ids. Kept in memory for the trainer, not stored."""
    rules_version: int | None = None
    """The manifest's, when the episode was scored. None if it was not recorded."""
    code: str | None = None
    """A hash of the code that played it: the environment's, and any workflow's or role function's."""

    def to_record(self) -> dict[str, Any]:
        record = {"format_version": FORMAT_VERSION, **vars(self)}
        del record["traces"]
        record["turns"] = [vars(turn) for turn in self.turns]
        record["usage"] = {name: vars(usage) for name, usage in self.usage.items()}
        return record

    @classmethod
    def from_record(cls, record: dict[str, Any], source: object = FILE_NAME) -> "Episode":
        values = dict(record)
        check_format("episode", values.pop("format_version", None), FORMAT_VERSION, source)
        values["turns"] = [Turn(**turn) for turn in values["turns"]]
        values["usage"] = {name: Usage(**usage) for name, usage in values["usage"].items()}
        values["stop_reason"] = StopReason(values["stop_reason"])
        return cls(**values)


def read_episodes(path: Path) -> Iterator[Episode]:
    """Stream an episode file, also while it is being written."""
    for number, line in read_lines(path):
        try:
            yield Episode.from_record(json.loads(line), path)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path}, line {number}, is not an episode ({error}). Remove that line and run again."
            ) from None
