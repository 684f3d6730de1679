"""What the training loop sees of a sampler. Importing this does not import torch.

policy = await open_policy(settings, weights=model)
for step in ...:
    ...                                 # play episodes with `policy`: every reply has a `Trace`
    await policy.release()              # synchronous training only
    ...                                 # optimiser step
    await policy.update(model, step)
await policy.close()
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from treegym.trainer_api import EnvSettings, ModelSettings
from treegym_trainer.sampling.servers.settings import VllmSettings

if TYPE_CHECKING:
    import torch

    from treegym_trainer.sampling.policy import Policy

Weights: TypeAlias = "torch.nn.Module | Mapping[str, torch.Tensor]"
"""A live model, plain or with a LoRA adapter, or a plain model's whole tensors by name."""


@dataclass
class Counters:
    """Tokens since the sampler was opened."""

    sampled: int = 0
    computed: int = 0
    """Positions that went through the model."""
    saved: int = 0
    """Prompt positions that did not, because they were shared or cached."""


@dataclass(frozen=True)
class SamplingRequest:
    """One completion to be sampled. It ends after a stop token or string, which stays among its ids."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop: Sequence[str] = ()
    group: str = ""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    logprobs: list[float]
    """At the order's temperature (1 if that is 0), and before top-p."""
    cut: bool
    """Whether it ended at `max_tokens`."""
    version: int


class Sampler(Protocol):
    """Token ids in, token ids out."""

    counters: Counters

    async def sample(self, request: SamplingRequest) -> Completion: ...

    async def update(self, weights: Weights, version: int) -> None: ...

    async def release(self) -> None: ...

    async def close(self) -> None: ...


async def open_policy(
    settings: ModelSettings,
    weights: torch.nn.Module | None = None,
    *,
    version: int = 0,
    asynchronous: bool = False,
    vllm: VllmSettings | None = None,
) -> Policy:
    """A model whose replies carry exact traces, sampling from `weights` or else from `settings.name`.

    The built-in sampler reads the trainer's own tensors where their dtype and device suit it, so they
    must not change while requests are in flight. With `asynchronous` it keeps a copy, and they may.
    """
    from treegym_trainer.chat.template import open_chat
    from treegym_trainer.sampling.policy import Policy

    chat = await asyncio.to_thread(open_chat, settings)
    sampler: Sampler
    if vllm is None:
        from treegym_trainer.sampling.builtin.sampler import open_builtin

        sampler = await open_builtin(settings, chat, weights, version, share=not asynchronous)
    else:
        from treegym_trainer.sampling.vllm.sampler import open_vllm

        sampler = await open_vllm(settings, vllm, chat, weights, version, asynchronous)
    return Policy(settings, chat, sampler, trained=weights is not None)


@asynccontextmanager
async def serve_roles(
    envs: Sequence[EnvSettings], vllm: VllmSettings | None
) -> AsyncIterator[list[EnvSettings]]:
    """Start the servers of `vllm.roles`, and give `envs` with those roles bound to them."""
    if vllm is None or not vllm.roles:
        yield list(envs)
        return
    from treegym_trainer.sampling.vllm.roles import bound_to_servers

    async with bound_to_servers(envs, vllm) as bound:
        yield bound
