"""Compiling a function of rows once for any number of rows, and checking it before it is used."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Numbers in a trial's largest tensor. The compiler tunes a kernel for the size that it first sees.
_CPU_TRIAL = 2**19
_GPU_TRIAL = 2**25


class Kernel:
    """A function whose positional arguments are tensors (or None) with one row for each token.

    Its keyword arguments do not depend on the number of rows. It returns a tuple of new tensors. Each
    combination of widths and dtypes is compiled once, and compared with the uncompiled function. If that
    fails, a warning says why, and the function runs uncompiled from then on.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function = function
        self.problem: str | None = None
        self._checked: set[tuple[Any, ...]] = set()

    def __call__(self, compiled: bool, *rows: Any, **fixed: Any) -> tuple[Tensor, ...]:
        with torch.autocast(rows[0].device.type, enabled=False):
            # A single row would be compiled apart, and a dispatch mode must see each operation.
            if compiled and len(rows[0]) > 1 and not torch._C._len_torch_dispatch_stack():
                self._check(rows, fixed)
                if self.problem is None:
                    return self._run_compiled(rows, fixed)
            return self.function(*rows, **fixed)

    @cached_property
    def _compiled(self) -> Callable[..., tuple[Tensor, ...]]:
        compiled = torch.compile(self.function, dynamic=False, fullgraph=True)
        # One process may run several models, each with a few widths: more variants than the default 8.
        return torch._dynamo.config.patch(recompile_limit=256)(compiled)

    def _run_compiled(self, rows: tuple[Any, ...], fixed: dict[str, Any]) -> tuple[Tensor, ...]:
        rows = tuple(map(_plain, rows))
        for tensor in rows:
            if tensor is not None:
                torch._dynamo.mark_dynamic(tensor, 0)
        return self._compiled(*rows, **{name: _plain(value) for name, value in fixed.items()})

    def _check(self, rows: tuple[Any, ...], fixed: dict[str, Any]) -> None:
        variant = (
            rows[0].device,
            *(None if tensor is None else (tensor.shape[1:], tensor.dtype) for tensor in rows),
            *((v.shape, v.dtype) if isinstance(v, Tensor) else v for v in fixed.values()),
        )
        if self.problem is not None or variant in self._checked:
            return
        try:
            self.problem = self._mismatch(rows, fixed)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no compiler, no Triton, a full disk: each fails in its own way
            self.problem = f"it failed with {type(error).__name__}: {' '.join(str(error).split()):.200}"
        self._checked.add(variant)
        if self.problem is not None:
            name = self.function.__name__.strip("_").replace("_", " ")
            logger.warning(f"The {name} kernel runs uncompiled, which is slower, because {self.problem}.")

    def _mismatch(self, rows: tuple[Any, ...], fixed: dict[str, Any]) -> str | None:
        """How the compiled function differs from the plain one, on random tensors like these."""
        device = rows[0].device
        generator = torch.Generator(device).manual_seed(0)
        count = max(37, (_CPU_TRIAL if device.type == "cpu" else _GPU_TRIAL) // rows[0][0].numel() - 3)

        def random(like: Tensor, *shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=like.dtype)

        rows = tuple(None if t is None else random(t, count, *t.shape[1:]) for t in rows)
        fixed = {name: random(v, *v.shape) if isinstance(v, Tensor) else v for name, v in fixed.items()}
        results = zip(self._run_compiled(rows, fixed), self.function(*rows, **fixed), strict=True)
        for found, expected in results:
            error = float((found.float() - expected.float()).norm() / expected.float().norm())
            if found.dtype != expected.dtype or not error <= (0.02 if found.dtype.itemsize < 4 else 1e-4):
                return f"it differs from the plain code by {error:.1e}"
        return None


def _plain(value: Any) -> Any:
    """Without what would make the compiler specialise: strides, `requires_grad`, being a parameter."""
    return value.detach().contiguous() if isinstance(value, Tensor) else value
