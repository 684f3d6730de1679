"""The sending end of a NCCL group that vLLM's workers join. It has never run on a GPU.

It calls the library that torch has loaded, since `torch.cuda.nccl.init_rank` fails before Python 3.13
(pytorch issue 38019).
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treegym_trainer.sampling.servers.client import ServerError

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


class Sender:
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
        raise ServerError(f'NCCL cannot be loaded ({error}); use vllm.transfer = "folder"') from None


def _on_gpu(tensor: Tensor) -> Tensor:
    return tensor.cuda()
