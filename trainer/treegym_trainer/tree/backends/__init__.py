"""Choosing an attention back end. None is used before it has matched plain attention on this device."""

import logging
from collections.abc import Collection

import torch

from treegym.errors import RunError, unknown
from treegym_trainer.models.support import Unsupported
from treegym_trainer.tree.backends.check import LayerKind, mismatch
from treegym_trainer.tree.backends.flash import flash
from treegym_trainer.tree.backends.flex import flex
from treegym_trainer.tree.backends.sdpa import matmul, sdpa
from treegym_trainer.tree.visibility import Backend

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "sdpa", "flex", "flash")

_FASTEST_FIRST: dict[str, Backend] = {"flash": flash, "flex": flex, "sdpa": sdpa, "matmul": matmul}


def check_name(name: str) -> None:
    if name not in BACKENDS:
        raise unknown("attention back end", name, BACKENDS)


def _require_hardware(name: str, device: torch.device, dtype: torch.dtype) -> None:
    if name in ("flash", "flex") and device.type != "cuda":
        raise Unsupported("it needs a CUDA device to train")
    if name == "flash" and dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported("it needs bfloat16 or float16")


def choose(
    wanted: str, kinds: Collection[LayerKind], device: torch.device, dtype: torch.dtype
) -> tuple[str, Backend]:
    """The back end asked for, or the next one that is right for these kinds of layer."""
    names = list(_FASTEST_FIRST)
    problems: list[str] = []
    for name in names[0 if wanted == "auto" else names.index(wanted) :]:
        try:
            _require_hardware(name, device, dtype)
            found = (mismatch(_FASTEST_FIRST[name], kind, device, dtype) for kind in kinds)
            problem = next(filter(None, found), None)
        except Unsupported as reason:
            if name != wanted:
                continue
            problem = str(reason)
        except Exception as error:  # a kernel can fail to import, compile or launch, each in its own way
            problem = f"it failed with {error!r:.200}"
        if problem is None:
            for earlier in problems:
                logger.warning(f"{earlier} Using {name} instead.")
            return name, _FASTEST_FIRST[name]
        problems.append(f"The {name} attention back end is not used, because {problem}.")
    raise RunError(" ".join(problems))
