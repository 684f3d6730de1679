"""The device to compute on, and its fastest safe dtype."""

import torch

from treegym.errors import UserError


def named_device(name: str) -> str:
    """What `auto` stands for. Unlike `pick_device`, this takes no memory on the first GPU."""
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def pick_device(name: str = "auto") -> torch.device:
    name = named_device(name)
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise UserError(
            f"The device {name!r} cannot be used ({cause}). Choose auto, cpu or cuda:N."
        ) from None
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The dtype to compute in. Emulated bf16 is many times slower than fp32, so `auto` asks the hardware."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
