"""Getting weights to the servers: as files in a folder that both sides see, or by NCCL broadcast."""

import asyncio
import base64
import copy
import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from treegym_sdk.agent import in_thread
from treegym_trainer.models.weights import has_adapter, named_tensors, skeleton
from treegym_trainer.sampling.servers.client import Server
from treegym_trainer.sampling.vllm.nccl import Sender

SendTo = Callable[[Server], Awaitable[None]]

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def lora_rank(model: Any) -> int | None:
    """The `--max-lora-rank` for this model's adapter; None if it has none, or none that vLLM takes."""
    if not has_adapter(model):
        return None
    config = model.active_peft_config
    if config.modules_to_save or config.bias != "none" or config.rank_pattern or config.target_parameters:
        return None
    return next((rank for rank in _LORA_RANKS if rank >= config.r), None)


class WeightSender:
    """Each `pack_` method reads the weights, and returns what delivers them to one server."""

    def __init__(self, model: Any, dtype: torch.dtype, folder: Path, nccl: bool, untie: bool = False) -> None:
        self._skeleton = skeleton(model)
        self._untie = untie
        self._dtype = dtype
        self._folder = folder
        self._links: dict[Server, Sender] | None = {} if nccl else None
        self._broadcasting = asyncio.Lock()
        self._adapters: dict[Server, str] = {}
        self._count = 0

    def pack_whole(self, weights: torch.nn.Module, adapted: bool = True) -> SendTo:
        tensors = self._checkpoint(weights, adapted)
        if self._links is not None:
            return lambda server: self._broadcast(server, tensors)
        folder = self._fresh("weights")
        self._save(tensors, folder)

        async def deliver(server: Server) -> None:
            await server.call(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            )

        return deliver

    def write_base(self, model: Any) -> Path:
        """The model without its adapter, for servers to start from."""
        folder = self._fresh("base")
        self._save(self._checkpoint(model, adapted=False), folder)
        return folder

    def pack_adapter(self, model: Any) -> SendTo:
        folder = self._fresh("adapter")
        model.save_pretrained(folder, save_embedding_layers=False)
        name = f"{self._folder.name}-{folder.name}"  # vLLM caches an adapter by its name

        async def deliver(server: Server) -> None:
            await server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
            await self.unload_adapter(server)
            self._adapters[server] = name

        return deliver

    def model_name(self, server: Server) -> str:
        return self._adapters.get(server, server.model)

    async def unload_adapter(self, server: Server) -> None:
        if name := self._adapters.pop(server, None):
            await server.call("/v1/unload_lora_adapter", {"lora_name": name}, timeout=30)

    def _fresh(self, kind: str) -> Path:
        """The one before is kept: a server may read an adapter again while it is in use."""
        for old in sorted(self._folder.glob(f"{kind}-*"))[: -1 if kind == "adapter" else None]:
            shutil.rmtree(old)
        self._count += 1
        folder = self._folder / f"{kind}-{self._count:08}"
        folder.mkdir()
        return folder

    def _save(self, tensors: dict[str, Tensor], folder: Path) -> None:
        config = copy.deepcopy(self._skeleton.config)
        config.architectures = [type(self._skeleton).__name__]
        if self._untie:
            config.tie_word_embeddings = False
        config.save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def _checkpoint(self, weights: torch.nn.Module, adapted: bool) -> dict[str, Tensor]:
        """The tensors as a saved model has them, which for a mixture of experts is not as it runs."""
        parameters = dict(self._skeleton.named_parameters(remove_duplicate=not self._untie))
        buffers = dict(self._skeleton.named_buffers()).keys() & self._skeleton.state_dict().keys()
        tensors = {
            name: tensor.to("cpu", self._dtype if name in parameters else None, copy=self._untie)
            for name, tensor in named_tensors(weights, adapted)
            if name in parameters or name in buffers
        }
        saved = revert_weight_conversion(self._skeleton, tensors)
        return {name: tensor.contiguous() for name, tensor in saved.items()}

    async def _broadcast(self, server: Server, tensors: dict[str, Tensor]) -> None:
        """Each server has a group of its own with the trainer, so that a dead one holds up no other."""
        assert self._links is not None
        info = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        async with self._broadcasting:  # two communicators at work on one GPU can deadlock
            if server not in self._links:
                self._links[server] = await _connect(server)
            await server.call("/start_weight_update")
            receiving = server.call("/update_weights", {"update_info": info})
            # On a thread that is never joined, for it blocks for good if the server has died.
            await asyncio.gather(receiving, in_thread(partial(self._links[server].send, tensors.values())))
            await server.call("/finish_weight_update")


async def _connect(server: Server) -> Sender:
    size, sender = 1 + (await server.call("/get_world_size", method="get"))["world_size"], Sender()
    unique = base64.b64encode(sender.unique_id).decode()
    info = {"nccl_unique_id_b64": unique, "rank_offset": 1, "world_size": size, "packed": False}
    joining = server.call("/init_weight_transfer_engine", {"init_info": info})
    await asyncio.gather(joining, in_thread(lambda: sender.join(size)))
    return sender
