"""What an agent's `solve(task, model, roles)` is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Result:
    """What `solve` returns when a bare number does not say enough. A dictionary of these keys works too."""

    reward: float
    metrics: dict[str, float] = field(default_factory=dict)
    components: dict[str, float] = field(default_factory=dict)
    success: bool | None = None


@dataclass(frozen=True)
class Endpoint:
    """The policy or a role, as an OpenAI-compatible server that knows this episode by its key."""

    base_url: str
    api_key: str = field(repr=False)
    name: str
    _shared_client: Callable[[], Any] = field(repr=False)

    @property
    def client(self) -> Any:
        """An `openai.AsyncOpenAI` for an async `solve`, and an `openai.OpenAI` for a plain one."""
        return self._shared_client().with_options(base_url=self.base_url, api_key=self.api_key)
