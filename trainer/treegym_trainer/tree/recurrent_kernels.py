"""The kernels inside a mixer, and the start-up check that it can go on from a state.

transformers calls flash-linear-attention, causal-conv1d and mamba-ssm where they are installed, and else its
own PyTorch code. For each pass we put that code in the place of every kernel that has not passed the check
on this device. It pads each row to whole blocks of up to 256 tokens, so we fit the blocks to the row.
"""

import inspect
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from treegym_trainer.models.mixers import run_mixer
from treegym_trainer.models.support import Unsupported
from treegym_trainer.tree.backbone import Backbone, Change, swapped

logger = logging.getLogger(__name__)

_DISTRIBUTIONS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}
_FIRST, _SECOND = 20, 70  # tokens before and after the check's cut; the second is more than one block

_chosen: WeakKeyDictionary[nn.Module, dict[torch.dtype, list[str]]] = WeakKeyDictionary()


class _Kernel(NamedTuple):
    file: ModuleType
    name: str
    package: str | None  # the installed package that it comes from
    reference: Callable[..., Any]


def references(mixers: Iterable[nn.Module], but: Collection[str] = ()) -> list[Change]:
    """Changes that make the mixers run PyTorch code, but for the kernels of the packages in `but`."""
    return [(k.file, k.name, k.reference) for k in _kernels(mixers) if k.package not in but]


def check_states(backbone: Backbone, widths: Sequence[int]) -> None:
    """Raise `Unsupported` unless each kind of mixer gives the same in two parts as in one."""
    for mixer, width in _one_of_each(backbone, widths):
        try:
            error = _difference(backbone, mixer, width, torch.float32, ())
        except (TypeError, AttributeError):  # it needs other arguments, or more of a cache
            error = math.inf
        if not error <= 1e-3:
            raise Unsupported(f"its {type(mixer).__name__} layers cannot go on from a saved state")


def choose(backbone: Backbone, widths: Sequence[int], dtype: torch.dtype) -> list[str]:
    """The installed packages whose kernels match PyTorch's code here, in output and gradients."""
    if not on_gpu(backbone):
        return []
    known = _chosen.setdefault(backbone.model, {})
    if dtype not in known:
        known[dtype] = []
        kernels = _kernels(backbone.mixers)
        if not any(kernel.package for kernel in kernels):
            logger.warning(
                "The recurrent layers run PyTorch code, which is slow on a GPU. Install causal-conv1d, and "
                "flash-linear-attention (for linear attention) or mamba-ssm (for Mamba)."
            )
        for package in sorted({kernel.package for kernel in kernels if kernel.package}):
            if problem := _problem(backbone, widths, dtype, package):
                logger.warning(f"{package} is not used, because {problem}. Using PyTorch code instead.")
            else:
                known[dtype].append(package)
    return known[dtype]


def on_gpu(backbone: Backbone) -> bool:
    return backbone.device.type == "cuda"


def _problem(backbone: Backbone, widths: Sequence[int], dtype: torch.dtype, package: str) -> str | None:
    try:
        for mixer, width in _one_of_each(backbone, widths):
            error = _difference(backbone, mixer, width, dtype, [package])
            if not error <= (0.05 if dtype.itemsize < 4 else 0.01):  # Triton rounds fp32 products to TF32
                return f"it differs from PyTorch's code by {error:.1e} on a small tree"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel can fail to compile or launch, each in its own way
        return f"it failed with {error!r:.200}"
    return None


def _difference(
    backbone: Backbone, mixer: nn.Module, width: int, dtype: torch.dtype, packages: Collection[str]
) -> float:
    """The largest relative error of two parts run in `dtype` with `packages`, against one part in fp32.

    The weights are random: a fresh model's state adds less than rounding does, and FSDP2's are sharded.
    """
    device = backbone.device

    def results(dtype: torch.dtype, packages: Collection[str], cut: bool) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device, dtype=torch.float32)
            return (values * scale + mean).bfloat16().to(dtype).requires_grad_()

        def like(weight: Tensor) -> Tensor:
            if weight.dim() > 1:
                return random(*weight.shape, scale=weight.shape[-1] ** -0.5)
            return random(*weight.shape, scale=0.3, mean=-0.7)  # as a decay's logarithm, it fades slowly

        weights = {
            module: {name: like(p) for name, p in module.named_parameters(recurse=False)}
            for module in mixer.modules()
            if all(p.is_floating_point() for p in module.parameters(recurse=False))
        }
        hidden = random(2, _FIRST + _SECOND, width)
        with (
            swapped(*((m, "_parameters", m._parameters | own) for m, own in weights.items())),
            swapped(*references([mixer], but=packages)),
            torch.autocast(device.type, dtype if dtype.itemsize < 4 else None, dtype.itemsize < 4),
        ):
            state = run_mixer(mixer, hidden[:, :_FIRST], None)[1] if cut else None
            outputs = run_mixer(mixer, hidden[:, _FIRST * cut :], state)[0]
        output = torch.cat([part[:, -_SECOND:].flatten(2) for part in tree_leaves(outputs)], 2)
        (grad,) = torch.autograd.grad(output, hidden, random(*output.shape).detach().to(output.dtype))
        # The earliest tokens are beyond any convolution's reach: their gradient is all the recurrent state's.
        return [output.detach(), *grad.tensor_split([_FIRST - 8, _FIRST], 1)]

    with torch.inference_mode(False), torch.enable_grad(), backbone.attending(None):
        found, wanted = results(dtype, packages, True), results(torch.float32, (), False)
    least = 1e-3 * wanted[-1].norm()  # a gradient that has faded further is mostly rounding
    errors = [(a - b).norm() / b.norm().clamp(min=least) for a, b in zip(found, wanted, strict=True)]
    return torch.stack(errors).max().item()


def _one_of_each(backbone: Backbone, widths: Sequence[int]) -> list[tuple[nn.Module, int]]:
    pairs = zip(backbone.mixers, widths, strict=True)
    return list({(type(m), *(p.shape for p in m.parameters())): (m, width) for m, width in pairs}.values())


def _kernels(mixers: Iterable[nn.Module]) -> list[_Kernel]:
    files = dict.fromkeys(sys.modules[type(mixer).__module__] for mixer in mixers)
    return [kernel for file in files for kernel in _kernels_of(file)]


@cache
def _kernels_of(file: ModuleType) -> list[_Kernel]:
    """The functions of a model's file that choose between an installed kernel and PyTorch code."""
    kernels = []
    for name, function in list(vars(file).items()):
        if isinstance(function, nn.Module):  # so it is wrapped again where the `kernels` package is installed
            function = _closure(type(function).forward).get("func")
        inside = _closure(function)
        if {"implementation", "torch_function"} <= inside.keys():
            kernel, reference = inside["implementation"], inside["torch_function"]
            package = None if kernel is reference else kernel.__module__.partition(".")[0]
            kernels.append(
                _Kernel(file, name, _DISTRIBUTIONS.get(package or "", package), _fitted(reference))
            )
    return kernels


def _closure(function: object) -> dict[str, Any]:
    if not isinstance(function, FunctionType) or not function.__closure__:
        return {}
    return dict(inspect.getclosurevars(function).nonlocals)


def _fitted(reference: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(reference).parameters
    place = list(parameters).index("chunk_size") if "chunk_size" in parameters else -1

    def fitted(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
        if 0 < len(args) <= place:
            tokens, most = args[0].shape[1], kwargs.get("chunk_size", parameters["chunk_size"].default)
            blocks = -(-tokens // most)
            kwargs["chunk_size"] = -(-tokens // blocks)
        return reference(*args, **kwargs)

    return fitted
