"""Starting vLLM servers, or attaching to running ones. Only what was started here is ever stopped."""

import asyncio
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treegym.errors import RunError, UserError
from treegym.trainer_api import ModelSettings, is_connected
from treegym_trainer.models import names as model_names
from treegym_trainer.sampling.servers import open_files
from treegym_trainer.sampling.servers.client import Server, ServerError
from treegym_trainer.sampling.servers.gpus import deal_gpus, local_ranks, server_options
from treegym_trainer.sampling.servers.install import interpreter
from treegym_trainer.sampling.servers.settings import ServerSettings, VllmSettings

if TYPE_CHECKING:
    import torch  # a Ray node that only runs servers needs none

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# FlashInfer's sampler is compiled at first use, which needs a CUDA toolkit. The user's own value wins.
_DEFAULT_VARIABLES = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
_CONTROL_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
# A server that saw these would take itself for one of the trainer's processes.
_TRAINER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "PYTHONPATH",
)
_ports: set[int] = set()


class Started(Server, ABC):
    """A server that this run started."""

    @abstractmethod
    async def state(self) -> tuple[bool, str]:
        """Whether it has stopped, and the telling lines of its log."""


class Process(Started):
    """A server that runs on this node, under `supervisor.py`."""

    def __init__(self, command: Sequence[str], variables: dict[str, str], scratch: Path, host: str) -> None:
        self._port = port = _free_port(host)
        super().__init__(f"http://{host}:{port}")
        self.python, self.variables = command[0], variables
        self._log = scratch / f"server-{port}.log"
        supervisor = [
            sys.executable,
            "-I",
            "-S",
            str(Path(__file__).with_name("supervisor.py")),
            str(scratch),
        ]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*supervisor, *command, "--host", host, "--port", str(port)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,
            )

    async def state(self) -> tuple[bool, str]:
        """The cause of a failure is usually an exception far above the end of the log."""
        stopped = self.process.poll() is not None
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line for line in lines[:-10] if "Error: " in line or "error: " in line]
        return stopped, "\n".join(line[:400] for line in [*errors[:5], *lines[-10:]])

    async def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.process.wait, 15)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        _ports.discard(self._port)
        await super().close()


def _free_port(host: str) -> int:
    """A server takes seconds to bind its port, and meanwhile the system may offer that port again."""
    while True:
        with socket.create_server((host, 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _ports:
            _ports.add(port)
            return port


@dataclass(frozen=True)
class Launch:
    """What the servers of one model share, on whichever node they start."""

    model: ModelSettings
    table: ServerSettings
    arguments: list[str]
    controlled: bool
    """Whether they get the routes that replace weights."""

    def start(
        self,
        python: Path,
        size: int,
        gpus: list[int],
        scratch: Path,
        host: str = "127.0.0.1",
        trainer_gpus: int = 0,
    ) -> Process:
        """Start one server of `size` workers on `gpus`. The trainer has this node's first `trainer_gpus`."""
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith(_TRAINER_VARIABLES)
        }
        variables = _DEFAULT_VARIABLES | inherited | _VARIABLES
        variables |= _CONTROL_VARIABLES if self.controlled else {}
        variables["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
        placing, more = server_options(gpus, self.table, self.model, trainer_gpus)
        command = [str(python), "-m", "vllm.entrypoints.openai.api_server", *self.arguments]
        command += ["--tensor-parallel-size", str(size), *placing, *self.table.args]
        return Process(command, variables | more | self.table.env, scratch, host)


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
    await _wait_for(servers, vllm.start_timeout)
    return servers


async def _wait_for(servers: list[Server], seconds: float) -> None:
    deadline, waiting, told = time.monotonic() + seconds, list(servers), False
    while waiting:
        for server in servers:
            if isinstance(server, Started) and (state := await server.state())[0]:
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
                log = f" Its log says:\n{(await server.state())[1]}" if isinstance(server, Started) else ""
                raise RunError(
                    f"vLLM was not ready within {seconds:g} s (vllm.start_timeout): {error}.{log}"
                ) from None
            if not (told or isinstance(server, Started)):
                told = True
                logger.info(f"Waiting for vLLM at {server.url}.")
            await asyncio.sleep(_POLL_SECONDS)


async def _close(servers: list[Server]) -> None:
    await asyncio.gather(*(server.close() for server in servers))
