"""The class that an environment extends, and what its methods return."""

from dataclasses import dataclass, field
from typing import Any

from treegym_sdk.host import Host
from treegym_sdk.messages import Message

Task = dict[str, Any]
"""JSON data. The host reads two keys: `id` (unique across splits) and `tags` (name to short value)."""


class TaskError(ValueError):
    """A task that cannot be played. The host adds the file and line."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class OptionError(ValueError):
    """Options that the manifest's types allow but the environment cannot use."""


@dataclass
class Observation:
    """How an episode opens."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    max_turns: int | None = None
    """This task's turn limit, in place of the manifest's."""
    info: dict[str, Any] = field(default_factory=dict)
    """Kept in the episode record and never shown to the model."""


@dataclass
class Step:
    """The answer to one assistant message. Rewards, components and metrics add up over an episode."""

    messages: list[Message] = field(default_factory=list)
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    components: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    replace_context: bool = False
    """The model's next context is `messages` alone."""
    success: bool | None = None
    """Whether the task was solved. Unset, the total reward is compared with the manifest's `success`."""


class Environment:
    """One instance plays one episode. Any method may be `async`.

    Many episodes share a process, so keep state on `self` and draw from `random.Random(seed)`.
    Plain methods run one at a time; make a method `async` if it waits for something.

    An agent that runs its own loop defines `solve(self, task, model, roles)` in place of `reset` and `step`.

    A method `shortcut_NAME(self)` is a policy that tries for the reward without doing the task. Like
    `oracle`, it returns the next reply, or None to pass over a task to which it does not apply.
    `profile` and `check` play each one.
    """

    def __init__(self, options: dict[str, Any], host: Host) -> None:
        self.options = options
        self.host = host

    def tasks(self, split: str) -> Any:
        """The tasks of one of the manifest's splits: an iterable of `Task`, the same on every call."""
        raise NotImplementedError(f"{type(self).__name__} has no tasks of its own: pass --tasks FILE")

    def parse_task(self, row: Task) -> Any:
        """Turn a user's row into a `Task`, or raise `TaskError`. Values from text files are strings."""
        return row

    def task_warning(self, task: Task) -> Any:
        """A doubt about a task that can still be played, such as an answer that nothing matches, or None.

        The host shows each text once, before any episode, with the rows that have it.
        """
        return None

    def reset(self, task: Task, seed: int) -> Any:
        """Start the episode and return an `Observation`."""
        raise NotImplementedError(f"{type(self).__name__} needs a reset(task, seed) method")

    def step(self, message: Message) -> Any:
        """Answer an assistant message with a `Step`. A bad action is an observation, not an exception."""
        raise NotImplementedError(f"{type(self).__name__} needs a step(message) method")

    def finish(self, reason: str) -> Any:
        """Grade an episode that the host ended (`max_turns` or `context`), with a `Step` or None.

        The reward is capped at the manifest's `failure`, which is also what None scores.
        """
        return None

    def close(self) -> Any:
        """Release what the episode holds."""

    def oracle(self) -> Any:
        """The next reply of a policy that wins: text or an assistant message. Optional."""
        raise NotImplementedError

    def idle(self) -> Any:
        """The next reply of a policy that does nothing useful."""
        return "I don't know."
