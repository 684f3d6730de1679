"""Sampling on vLLM servers. Token ids go in and come out, and no token is drawn from a stale cache.

An update interrupts the requests in flight, which then go on from their last token under the new weights.
Every request carries a cache salt that changes with the weights, so older keys and values never match.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import torch

from treegym.errors import EpisodeFailure, RunError, UserError
from treegym.trainer_api import ModelSettings, RequestRefused, TokenPath
from treegym_trainer.chat.template import Chat
from treegym_trainer.models.names import adapter_base
from treegym_trainer.sampling.base import Completion, SamplingRequest
from treegym_trainer.sampling.servers import launch, open_files
from treegym_trainer.sampling.servers.client import Server, ServerError
from treegym_trainer.sampling.servers.router import Router
from treegym_trainer.sampling.servers.settings import VllmRole, VllmSettings, check_vllm, needed_logprobs
from treegym_trainer.sampling.vllm.completions import complete
from treegym_trainer.sampling.vllm.options import policy_options
from treegym_trainer.sampling.vllm.transfer import Send, WeightSender, lora_rank


async def open_vllm(
    model: ModelSettings, vllm: VllmSettings, chat: Chat, weights: Any, version: int, asynchronous: bool
) -> "VllmSampler":
    """Start or attach to the servers of `vllm`, and give them `weights`, if any, as `version`."""
    trained = not isinstance(model, VllmRole)
    if trained:
        check_vllm(vllm, model, asynchronous)
    if vllm.transfer == "nccl" and not torch.cuda.is_available():
        raise UserError('vllm.transfer = "nccl" needs the trainer on a GPU. Use "folder".')
    async with AsyncExitStack() as stack:
        scratch = launch.scratch_folder(stack, vllm)
        sender = None
        if weights is not None:
            sender = WeightSender(weights, launch.server_dtype(model), scratch, vllm.transfer == "nccl")
        if vllm.urls:
            servers = await launch.attach(stack, vllm)
            for server in servers if trained else ():
                await _check_logprobs(server, model)
        else:
            source = model
            if sender and sender.untie:
                folder = await asyncio.to_thread(sender.write_base, weights)
                chat.tokenizer.save_pretrained(folder)
                source = model.model_copy(update={"name": str(folder)})
            options, table = policy_options(model, vllm, lora_rank(weights))
            try:
                servers = await launch.start_servers(stack, source, table, scratch, None, options)
            except RunError as error:
                raise RunError(f"{error}\nTo train without vLLM, pass --sampler builtin.") from error
        chat.context_length = min(chat.context_length, *(s.context_length or 2**31 for s in servers))
        sampler = VllmSampler(model, vllm, Router(servers), sender, version)
        if weights is not None:
            await sampler.update(weights, version)
        sampler.resources = stack.pop_all()
        return sampler


class VllmSampler:
    repeatable = False

    def __init__(
        self,
        model: ModelSettings,
        vllm: VllmSettings,
        router: Router,
        sender: WeightSender | None,
        version: int,
    ) -> None:
        self.router = router
        self.resources = AsyncExitStack()
        self._model, self._vllm, self._sender, self._version = model, vllm, sender, version
        self._salt = secrets.token_hex(16)
        self._updating = asyncio.Lock()
        self._open = asyncio.Event()
        self._open.set()
        self._asleep = False
        self._takes_adapters = True
        self._has_base = not vllm.urls and not adapter_base(model.name)

    async def sample(self, request: SamplingRequest) -> Completion:
        # The servers' log-probabilities may include top-p.
        if self._sender and request.top_p != self._model.top_p:
            raise RequestRefused(
                "top_p", "Drop `top_p` from the request, or set model.top_p: vLLM is sampling."
            )
        tokens: list[int] = []
        logprobs: list[float] = []
        version, faults, reason = self._version, 0, "abort"
        if self._asleep:
            async with self._updating:
                await self._wake()
        while reason == "abort" and len(tokens) < request.max_tokens:
            while not self._open.is_set():
                await self._open.wait()
            if (server := self.router.pick(request.group)) is None:
                raise EpisodeFailure("server", f"No vLLM server is left: {self.router.last_fault}")
            version = version if tokens else self._version
            try:
                new, scores, reason = await self._ask(server, request, tokens)
            except ServerError as error:
                faults = await self._handle_failure(server, error, faults)
                continue
            tokens += new
            logprobs += scores
            if tokens and tokens[-1] in request.stop_ids:
                reason = "stop"
        return Completion(tokens, logprobs, reason != "stop", version)

    async def update(self, weights: Any, version: int) -> None:
        sender = self._sender
        assert sender, "a policy that is opened without weights keeps its own"
        async with self._updating:
            if self._takes_adapters and lora_rank(weights):
                if not self._has_base:
                    await self._send(await asyncio.to_thread(sender.pack_full, weights, False), self._version)
                    self._has_base = True
                self._takes_adapters = await self._accept_adapters()
            if self._takes_adapters and lora_rank(weights):
                await self._send(await asyncio.to_thread(sender.pack_adapter, weights), version)
            else:
                self._has_base = False
                await self._send(await asyncio.to_thread(sender.pack_full, weights), version)

    async def release(self) -> None:
        self._salt = secrets.token_hex(16)
        if self._vllm.sleep and not self._asleep:
            await self._on_all(lambda server: server.call("/sleep?level=1"))
            self._asleep = True

    async def close(self) -> None:
        async with self.resources:
            if self._sender:
                await self._sender.leave_group()
            for server in self.router.alive if self._vllm.urls else ():  # leave them fit for their next user
                with suppress(ServerError):
                    if self._asleep:
                        await server.call("/wake_up", timeout=60)
                    if self._sender:
                        await self._sender.unload_adapter(server)

    async def _ask(
        self, server: Server, request: SamplingRequest, begun: list[int]
    ) -> tuple[list[int], list[float], str]:
        body = {
            "model": self._sender.model_name(server) if self._sender else server.model,
            "max_tokens": request.max_tokens - len(begun),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": (request.seed + len(begun) * 0x9E3779B97F4A7C15) % 2**63,
            "stop": list(request.stop),
            "stop_token_ids": sorted(request.stop_ids),
            "cache_salt": self._salt,
        }
        prompt = TokenPath(begun, TokenPath.of(request.prompt)) if begun else request.prompt
        server.load += 1
        try:
            return await complete(server, prompt, body, self._model.timeout)
        finally:
            server.load -= 1

    async def _send(self, send: Send, version: int) -> None:
        async def drain(server: Server) -> None:
            while server.load:  # repeatedly, since a request may still be on its way there
                await server.call("/abort_requests", timeout=60)
                await asyncio.sleep(0.05)

        self._open.clear()
        try:
            await self._wake()
            await self._on_all(drain)
            await send(self.router)
            self._check_alive()
            self._version = version
        finally:
            self._salt = secrets.token_hex(16)
            self._open.set()

    async def _handle_failure(self, server: Server, error: ServerError, faults: int) -> int:
        """Retire a dead server, or wait before a retry, or fail the episode. Returns the faults so far."""
        shortage = open_files.explain(error)
        if not shortage:
            try:
                await server.check_health()
            except ServerError as unhealthy:
                if not (shortage := open_files.explain(unhealthy)):
                    _, log = await server.state()
                    self.router.retire(server, f"{error}. Its log says:\n{log}" if log else error)
                    return faults
        if faults >= self._model.retries or 400 <= (error.status or 0) < 429:
            raise EpisodeFailure("open_files" if shortage else "server", shortage or str(error)) from None
        await asyncio.sleep(min(0.2 * 2**faults, 10))
        return faults + 1

    async def _accept_adapters(self) -> bool:
        """Whether every server has the route, which vLLM adds only where adapters may be loaded."""
        for server in self.router.alive if self._vllm.urls else ():
            try:
                await server.call("/v1/load_lora_adapter", method="get")
            except ServerError as error:
                if error.status == 404:
                    return False
        return True

    async def _wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # what the trainer's step has freed is what the servers wake into
            await self._on_all(lambda server: server.call("/wake_up"))
            self._asleep = False

    async def _on_all(self, work: Callable[[Server], Awaitable[object]]) -> None:
        await self.router.on_all(work)
        self._check_alive()

    def _check_alive(self) -> None:
        if not self.router.alive:
            advice = (
                " Servers need VLLM_SERVER_DEV_MODE=1, and must see vllm.folder." if self._vllm.urls else ""
            )
            raise RunError(f"No vLLM server is left: {self.router.last_fault}.{advice}")


async def _check_logprobs(server: Server, model: ModelSettings) -> None:
    """With only the likeliest token allowed, a processed log-probability is 0 and a raw one is not."""
    if not (needed := needed_logprobs(model)):
        return
    body = {"model": server.model, "max_tokens": 1, "temperature": 1, "top_k": 1}
    try:
        _, logprobs, _ = await complete(server, [7, 5, 11], body)
    except ServerError as error:
        raise UserError(f"{error}. Check that vllm.urls names vLLM servers.") from None
    if (logprobs == [0]) != (needed == "processed_logprobs"):
        raise UserError(f"For this temperature and top-p, start {server.url} with --logprobs-mode {needed}.")
