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
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from treegym.trainer_api import EnvSettings, ModelSettings
from treegym_trainer.sampling.servers.settings import VllmSettings

if TYPE_CHECKING:
    import torch

    from treegym_trainer.sampling.policy import Policy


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
    """At the request's temperature (1 if that is 0), and before top-p."""
    cut: bool
    """Whether it ended at `max_tokens`."""
    version: int


class Sampler(Protocol):
    """Token ids in, token ids out."""

    repeatable: bool
    """Whether the same requests, in the same order and from a cold cache, give the same bits. The loop then
    keeps episodes in lockstep, and starts every step cold. A server batches by arrival time, so it is not."""

    async def sample(self, request: SamplingRequest) -> Completion: ...

    async def update(self, weights: torch.nn.Module, version: int) -> None:
        """Sample from `weights`, a plain model or one with a LoRA adapter, and drop the KV cache."""

    async def release(self) -> None:
        """Give memory back while the trainer steps. Nothing may be in flight."""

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
    envs: Sequence[EnvSettings], vllm: VllmSettings | None, processes: int = 1
) -> AsyncIterator[list[EnvSettings]]:
    """Start the servers of `vllm.roles`, and give `envs` with those roles bound to them."""
    if vllm is None or not vllm.roles:
        yield list(envs)
        return
    from treegym_trainer.sampling.vllm.roles import bound_to_servers

    async with bound_to_servers(envs, vllm, processes) as bound:
        yield bound
