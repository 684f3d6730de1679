"""Starting vLLM servers, or attaching to running ones. Only what was started here is ever stopped."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from treegym.errors import RunError, UserError
from treegym.trainer_api import ModelSettings, is_connected
from treegym_trainer.models import names as model_names
from treegym_trainer.sampling.servers import open_files
from treegym_trainer.sampling.servers.client import Server, ServerError
from treegym_trainer.sampling.servers.gpus import deal_gpus, local_ranks
from treegym_trainer.sampling.servers.install import interpreter
from treegym_trainer.sampling.servers.process import Launch
from treegym_trainer.sampling.servers.settings import VllmSettings

if TYPE_CHECKING:
    import torch  # a Ray node that only runs servers needs none

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


def server_dtype(model: ModelSettings) -> "torch.dtype":
    from treegym_trainer.models.devices import pick_device, pick_dtype

    return pick_dtype(model.dtype, pick_device(model.device))


def scratch_folder(stack: AsyncExitStack, vllm: VllmSettings) -> Path:
    parent = Path(vllm.folder).expanduser().absolute() if vllm.folder else None
    scratch = Path(tempfile.mkdtemp(prefix="treegym-vllm-", dir=parent))
    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    return scratch


async def start_servers(
    stack: AsyncExitStack,
    model: ModelSettings,
    vllm: VllmSettings,
    scratch: Path,
    role: str | None = None,
    options: Sequence[str] = (),
    processes: int = 1,
) -> list[Server]:
    """Start the servers of the policy or of a `role`, and wait until they answer. `stack` stops them.

    `scratch` takes their logs, and `options` go on their command lines. `processes` is how many the trainer
    will have, which matters for servers that start before it.
    """
    import torch

    open_files.raise_limit()
    table = vllm if role is None else vllm.roles[role]
    name = model_names.adapter_base(model.name) or model.name
    nodes = []
    if is_connected():
        from treegym_trainer.sampling.servers import placement

        nodes = placement.hosts(vllm, table)
    # Another node may not see this one's download cache.
    arguments = [
        "--model",
        name if nodes and not Path(name).expanduser().is_dir() else model_names.locate(name),
    ]
    arguments += ["--dtype", str(server_dtype(model)).removeprefix("torch."), "--generation-config", "vllm"]
    arguments += ["--enable-prefix-caching", "--enable-prompt-tokens-details", *options]
    if model.context_length:
        arguments += ["--max-model-len", str(model.context_length)]
    spec = Launch(model, table, arguments, controlled=role is None)

    servers: list[Server] = []
    stack.push_async_callback(_close, servers)
    if nodes:
        servers += await placement.place(stack, spec, vllm, nodes, scratch)
    else:
        gpus = deal_gpus(vllm, role, count) if (count := torch.cuda.device_count()) else [[]] * table.servers
        python = await asyncio.to_thread(interpreter, vllm)
        # A server needs its whole share free, and fails if memory is freed while it measures its needs.
        torch.cuda.empty_cache()
        for size, own in zip(table.sizes, gpus, strict=True):
            servers.append(spec.start(python, size, own, scratch, trainer_gpus=local_ranks(processes)))
    where = " on other Ray nodes" if nodes else f"; logs in {scratch}"
    logger.info(f"Starting {len(servers)} vLLM server{'s' * (len(servers) > 1)} for {model.name}{where}.")
    await _wait_for(servers, vllm.start_timeout)
    return servers


async def attach(stack: AsyncExitStack, vllm: VllmSettings) -> list[Server]:
    """Wait until the running servers of `vllm.urls` answer."""
    open_files.raise_limit()
    servers = [Server(url) for url in vllm.urls]
    stack.push_async_callback(_close, servers)
    await _wait_for(servers, vllm.start_timeout, attached=True)
    return servers


async def _wait_for(servers: list[Server], seconds: float, attached: bool = False) -> None:
    deadline, waiting, told = time.monotonic() + seconds, list(servers), False
    while waiting:
        for server in servers:
            if (state := await server.state())[0]:
                raise RunError(f"A vLLM server stopped while starting. Its log says:\n{state[1]}")
        server = waiting[0]
        try:
            await server.identify()
            waiting.pop(0)
        except ServerError as error:
            if cause := open_files.explain(error):
                raise RunError(cause) from None
            if error.status in (401, 403, 404):
                raise UserError(f"{error}. Check vllm.urls, and the key in $VLLM_API_KEY.") from None
            if time.monotonic() > deadline:
                log = "" if attached else f" Its log says:\n{(await server.state())[1]}"
                raise RunError(
                    f"vLLM was not ready within {seconds:g} s (vllm.start_timeout): {error}.{log}"
                ) from None
            if attached and not told:
                told = True
                logger.info(f"Waiting for vLLM at {server.url}.")
            await asyncio.sleep(_POLL_SECONDS)


async def _close(servers: list[Server]) -> None:
    await asyncio.gather(*(server.close() for server in servers))
