"""The sending end of a NCCL group that vLLM's workers join. It has never run on a GPU.

It calls the library that torch has loaded, since `torch.cuda.nccl.init_rank` fails before Python 3.13
(pytorch issue 38019).
"""

import asyncio
import base64
import ctypes
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from treegym_sdk.agent import in_thread
from treegym_trainer.sampling.servers.client import Server, ServerError
from treegym_trainer.sampling.servers.process import Process

_JOIN_SECONDS = 120
# Run by a server's interpreter. It loads the library that vLLM would.
_PRINT_VERSION = """
import ctypes, os, torch
version = ctypes.c_int()
ctypes.CDLL(os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2").ncclGetVersion(ctypes.byref(version))
print(version.value)
"""

# From nccl.h.
_SUM = 0
_TYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Group:
    """One NCCL group of the trainer and every server's workers, so that one broadcast reaches them all.

    NCCL calls run on threads that are never joined, since they block forever if a peer has died.
    """

    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers
        self._root = _Root()

    async def join(self) -> None:
        """Raises `ServerError` if the group cannot be formed. The servers' weights are then untouched."""
        sizes = [
            (await server.call("/get_world_size", method="get"))["world_size"] for server in self.servers
        ]
        size, unique = 1 + sum(sizes), base64.b64encode(self._root.unique_id).decode()
        shared = {"nccl_unique_id_b64": unique, "world_size": size, "packed": False}
        joining = [
            server.call(
                "/init_weight_transfer_engine",
                {"init_info": shared | {"rank_offset": 1 + sum(sizes[:index])}},
            )
            for index, server in enumerate(self.servers)
        ]
        try:
            async with asyncio.timeout(_JOIN_SECONDS):
                await asyncio.gather(*joining, in_thread(lambda: self._root.join(size)))
        except TimeoutError:
            raise ServerError(f"the NCCL group was not formed within {_JOIN_SECONDS} s") from None

    async def broadcast(self, tensors: dict[str, Tensor]) -> None:
        """Replace every server's weights. After a `ServerError`, each may hold only some of the new ones."""
        info = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        await asyncio.gather(*(server.call("/start_weight_update") for server in self.servers))
        receiving = [server.call("/update_weights", {"update_info": info}) for server in self.servers]
        await asyncio.gather(*receiving, in_thread(lambda: self._root.send(tensors.values())))
        await asyncio.gather(*(server.call("/finish_weight_update") for server in self.servers))

    async def close(self) -> None:
        """Also ends a broadcast that waits for a dead peer, which would block the trainer's GPU."""
        with suppress(ServerError, TimeoutError):
            await asyncio.wait_for(in_thread(self._root.abort), 30)


async def check_versions(servers: list[Server]) -> None:
    """Raises `ServerError` if a server is known to have another NCCL version than the trainer."""
    code = ctypes.c_int()
    _library().ncclGetVersion(ctypes.pointer(code))
    ours = _dotted(code.value)
    # The servers that a run starts share one environment.
    for server in servers[:1] if isinstance(servers[0], Process) else servers:
        if (theirs := await _version_on(server)) not in (ours, None):
            raise ServerError(f"the trainer has NCCL {ours} and vLLM has {theirs}, which cannot form a group")


async def _version_on(server: Server) -> str | None:
    with suppress(ServerError, subprocess.SubprocessError, LookupError, TypeError, ValueError):
        if isinstance(server, Process):
            command = [server.python, "-c", _PRINT_VERSION]
            done = await asyncio.to_thread(
                subprocess.run, command, env=server.variables, capture_output=True, timeout=120
            )
            return _dotted(int(done.stdout.split()[-1]))
        packages = (await server.call("/server_info", timeout=120, method="get"))["system_env"][
            "pip_packages"
        ]
        (version,) = set(re.findall(r"nvidia-nccl-cu\d+==(\d+\.\d+\.\d+)", packages))
        return str(version)
    return None


def _dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


class _Root:
    """Rank 0. The others join by `unique_id`. `join` and `send` block until they do their part."""

    def __init__(self) -> None:
        self._library = _library()
        self._id, self._group = _UniqueId(), ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.pointer(self._id))
        self.unique_id = bytes(self._id)

    def join(self, size: int) -> None:
        opening = _on_gpu(torch.zeros(1))  # this also gives the thread its CUDA context
        self._call("ncclCommInitRank", ctypes.pointer(self._group), size, self._id, 0)
        self._collective("ncclAllReduce", opening, _SUM)  # vLLM's workers open with one
        torch.cuda.synchronize()

    def send(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._collective("ncclBroadcast", _on_gpu(tensor), 0)
        torch.cuda.synchronize()

    def abort(self) -> None:
        group, self._group = self._group, ctypes.c_void_p()
        if group:
            self._call("ncclCommAbort", group)

    def _collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        address, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._call(
            name, address, address, count, _TYPES[tensor.dtype], operation_or_root, self._group, stream
        )

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise ServerError(f"{name} failed with code {code}; NCCL_DEBUG=WARN shows why")


def _library() -> Any:
    try:
        return ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise ServerError(f"NCCL cannot be loaded: {error}") from None


def _on_gpu(tensor: Tensor) -> Tensor:
    return tensor.cuda()
