"""The `[train.vllm]` table."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from treegym.errors import UserError
from treegym.trainer_api import Count, ModelSettings, Seconds, Settings

REQUIREMENT = "vllm==0.32.0"
_OLDEST_DRIVER = 580  # that release is built for CUDA 13
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


class ServerSettings(Settings):
    """The servers of one model."""

    servers: Count = 1
    tensor_parallel: Count | list[Count] = 1
    """GPUs for each server: one number for all, or one each."""
    gpus: list[Annotated[int, Field(ge=0)]] | None = None
    """Dealt to the servers in order. They count among the devices that this process sees."""
    memory_fraction: float | None = Field(default=None, gt=0, le=1)
    args: list[str] = Field(default_factory=list)
    """Added to vLLM's command line."""
    env: dict[str, str] = Field(default_factory=dict)

    @property
    def sizes(self) -> list[int]:
        size = self.tensor_parallel
        return size if isinstance(size, list) else [size] * self.servers

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if len(self.sizes) != self.servers:
            raise ValueError(f"tensor_parallel has {len(self.sizes)} sizes, but servers = {self.servers}")
        if self.gpus is not None and len(self.gpus) != sum(self.sizes):
            raise ValueError(f"gpus lists {len(self.gpus)}, but these servers need {sum(self.sizes)}")
        return self


class VllmSettings(ServerSettings):
    python: str | None = None
    """An interpreter that has vLLM. Without one, `requirement` is installed on first use."""
    requirement: str = REQUIREMENT
    urls: list[Annotated[str, Field(pattern=r"^https?://")]] = Field(default_factory=list)
    """Attach to these running servers, and start none for the policy."""
    roles: dict[str, ServerSettings] = Field(default_factory=dict)
    """Roles whose models get servers too, by the role's name."""
    transfer: Literal["folder", "nccl"] = "folder"
    folder: str | None = None
    """Where weights are written for the servers to read. A temporary folder unless given."""
    sleep: bool = False
    """Share GPUs with the trainer: the servers sleep while it steps."""
    start_timeout: Seconds = 900


class VllmRole(ModelSettings):
    """A role whose model runs on the servers of `vllm.urls`."""

    vllm: VllmSettings


def check_vllm(vllm: VllmSettings, model: ModelSettings, asynchronous: bool) -> None:
    """Refuse what vLLM cannot do for the policy, before anything is installed or started."""
    if _has_temperature_and_top_p(model):
        raise UserError(
            "vLLM gives log-probabilities with both temperature and top-p applied, or with neither, and "
            "training needs them before top-p. Set model.top_p or model.temperature to 1."
        )
    if vllm.sleep and asynchronous:
        raise UserError(
            "Sleeping servers cannot sample while the trainer steps. Unset vllm.sleep or staleness."
        )
    if vllm.sleep and vllm.transfer == "nccl":
        raise UserError(
            'NCCL cannot join two processes on one GPU. With vllm.sleep, use transfer = "folder".'
        )
    if vllm.folder and not Path(vllm.folder).expanduser().is_dir():
        raise UserError(
            f"vllm.folder {vllm.folder} is not a folder. Create it, where the servers can read it."
        )
    if not vllm.urls:
        check_startable(vllm)


def why_no_vllm(vllm: VllmSettings, model: ModelSettings, asynchronous: bool) -> str | None:
    """Why `sampler = "auto"` should take the built-in sampler, or None if it should take vLLM.

    Nothing is installed or started.
    """
    if _has_temperature_and_top_p(model):
        return "vLLM cannot report log-probabilities between temperature and top-p."
    if vllm.sleep and asynchronous:
        return "Sleeping servers cannot sample while the trainer steps."
    if vllm.urls:
        return None
    if model.device.partition(":")[0] not in ("auto", "cuda") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return "The model is not on a GPU."
    if (driver := _driver_version()) is None:
        return "No NVIDIA GPU was found."
    if not vllm.python and vllm.requirement == REQUIREMENT and driver < _OLDEST_DRIVER:
        return f"{REQUIREMENT} needs NVIDIA driver {_OLDEST_DRIVER} or newer, and this is {driver}."
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        return "vLLM builds its Triton kernels with a C compiler, and none was found."
    return None


def _driver_version() -> int | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return int(subprocess.run(query, capture_output=True, check=True, timeout=60).stdout.split(b".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _has_temperature_and_top_p(model: ModelSettings) -> bool:
    return model.temperature not in (0, 1) and model.top_p < 1


def check_startable(vllm: VllmSettings) -> None:
    if vllm.python and not shutil.which(Path(vllm.python).expanduser()):
        raise UserError(f"vllm.python {vllm.python} is not a program. Give the interpreter that has vLLM.")
    if not vllm.python and vllm.requirement == REQUIREMENT and not shutil.which("nvidia-smi"):
        raise UserError(
            "vLLM's releases need an NVIDIA GPU, and none was found. Use the built-in sampler, set "
            "train.vllm.python to an interpreter with another build, or train.vllm.urls to running servers."
        )


def needed_logprobs(model: ModelSettings) -> LogprobsMode | None:
    """The server's mode that gives log-probabilities at the temperature and before top-p; None if both do."""
    if model.temperature not in (0, 1):
        return "processed_logprobs"
    return "raw_logprobs" if model.top_p < 1 else None
