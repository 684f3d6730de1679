"""Fused norms, rotary embedding, gated activation and loss, swapped into a model for each pass."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from treegym.errors import unknown
from treegym_trainer.tree.attention import current
from treegym_trainer.tree.backbone import Backbone, Change
from treegym_trainer.tree.backends.check import LayerKind
from treegym_trainer.tree.fused.kernels import KERNELS, GatedActivation, LogProbs, RmsNorm, Rotary
from treegym_trainer.tree.fused.matching import GatedMlp, Norm, is_rotary, match_mlp, match_norm
from treegym_trainer.tree.precision import compute_dtype

FUSED = tuple(KERNELS)

_ROTARY = "apply_rotary_pos_emb"  # a function in each of transformers' model files, and not a module
_SMALLEST_COMPILED = 10_000_000  # parameters in the decoder layers

_matches: WeakKeyDictionary[nn.Module, Norm | GatedMlp | None] = WeakKeyDictionary()


def compiling_pays(backbone: Backbone, dtype: torch.dtype) -> bool:
    """Not for a tiny model, nor on a CPU in fp32, where matrix products take nearly all the time."""
    size = sum(parameter.numel() for layer in backbone.layers for parameter in layer.parameters())
    device = backbone.device.type
    return size >= _SMALLEST_COMPILED and (device == "cuda" or (device == "cpu" and dtype.itemsize < 4))


class Fusion:
    """The kernels that one runner uses.

    Args:
        wanted: The names in `FUSED` to use and compile. None uses all, compiled if that pays.
        kinds: The model's kinds of attention layer. With none (no tree), only the loss is fused.
        dtype: The dtype of the matrix products.
    """

    def __init__(
        self,
        backbone: Backbone,
        wanted: Collection[str] | None,
        kinds: Collection[LayerKind],
        dtype: torch.dtype,
    ) -> None:
        for name in wanted or ():
            if name not in FUSED:
                raise unknown("fused kernel", name, FUSED)
        self._compiled = compiling_pays(backbone, dtype) if wanted is None else True
        names = set(FUSED if wanted is None else wanted)
        modules = [*backbone.inner.get_decoder().modules()] if kinds else []
        with backbone.attending(None):
            found = [(module, _match(module)) for module in modules if "forward" not in vars(module)]
        self._norms = [(m, match) for m, match in found if isinstance(match, Norm) and "norm" in names]
        self._mlps = [
            (m, match) for m, match in found if isinstance(match, GatedMlp) and "activation" in names
        ]
        files = {sys.modules.get(type(module).__module__) for module in modules if "rotary" in names}
        self._files = [file for file in files if hasattr(file, _ROTARY) and is_rotary(_original(file))]
        used = {"norm": self._norms, "rotary": self._files, "activation": self._mlps, "loss": "loss" in names}
        self._names = [name for name in FUSED if used[name]]
        self.compiles_loss = self._compiled and "loss" in names
        if self._compiled:
            with torch.inference_mode(False), torch.enable_grad():
                self._compile(backbone, kinds, dtype)

    def status(self) -> dict[str, str]:
        """For each kernel in use, "compiled" or "uncompiled"."""
        failed = {name for name in self._names if any(kernel.problem for kernel in KERNELS[name])}
        return {
            name: "compiled" if self._compiled and name not in failed else "uncompiled"
            for name in self._names
        }

    def changes(self) -> list[Change]:
        compiled = self._compiled
        return [
            *((module, "forward", partial(_norm, compiled, module, match)) for module, match in self._norms),
            *((module, "forward", partial(_mlp, compiled, module, match)) for module, match in self._mlps),
            *((file, _ROTARY, partial(_rotary, compiled, _original(file))) for file in self._files),
        ]

    def _compile(self, backbone: Backbone, kinds: Collection[LayerKind], dtype: torch.dtype) -> None:
        """Compile and check the usual shapes now. Any other is compiled and checked when it is first met."""
        # FSDP2 hands the layers their weights in the compute dtype, whatever its shards hold.
        table = backbone.inner.get_input_embeddings().weight
        stored = table.dtype if type(table) is nn.Parameter else dtype

        def zeros(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=backbone.device, requires_grad=True)

        outputs = []
        for width, norm in {(len(module.get_parameter("weight")), match) for module, match in self._norms}:
            x = zeros(2, width, dtype=stored if width == table.shape[1] else dtype)
            outputs.append(RmsNorm.apply(True, x, zeros(width, dtype=stored), *norm, dtype))
        for width, activation in {(getattr(m, mlp.up).out_features, mlp.activation) for m, mlp in self._mlps}:
            outputs.append(GatedActivation.apply(True, zeros(2, width), zeros(2, width), activation))
        for heads, key_heads, size in {kind[:3] for kind in kinds if self._files}:
            cos, sin = zeros(2, 2, size, dtype=stored).detach()
            outputs += Rotary.apply(True, zeros(2, heads, size), zeros(2, key_heads, size), cos, sin)
        if self.compiles_loss:
            logits = zeros(2, len(table), dtype=torch.promote_types(dtype, torch.float32))
            outputs += LogProbs.apply(True, logits, *[torch.arange(2, device=backbone.device)] * 2, True)
        if outputs:
            torch.autograd.backward([out.sum() for out in outputs])


def _match(module: nn.Module) -> Norm | GatedMlp | None:
    if module not in _matches:
        _matches[module] = match_norm(module) or match_mlp(module)
    return _matches[module]


def _original(file: object) -> Callable[..., Any]:
    function = getattr(file, _ROTARY)
    return function.args[1] if isinstance(function, partial) and function.func is _rotary else function


def _norm(compiled: bool, module: Any, norm: Norm, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return type(module).forward(module, *args, **kwargs)
    # Rounding here leaves one half-precision tensor for all the linear layers that follow, not one for each.
    (x,) = args
    return RmsNorm.apply(compiled, x.reshape(-1, x.shape[-1]), module.weight, *norm, compute_dtype(x)).view(
        x.shape
    )


def _mlp(compiled: bool, module: Any, mlp: GatedMlp, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return type(module).forward(module, *args, **kwargs)
    gate, up = getattr(module, mlp.gate)(*args), getattr(module, mlp.up)(*args)
    product = GatedActivation.apply(compiled, gate.flatten(0, -2), up.flatten(0, -2), mlp.activation)
    return getattr(module, mlp.down)(product.view(up.shape))


def _rotary(compiled: bool, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # All models of one architecture share the function, and a sampler may be running one in another thread.
    if current.get(None) is None or len(args) != 4 or kwargs:
        return original(*args, **kwargs)
    query, key, cos, sin = args
    whole_heads = all(x.dim() == 4 and (len(x), *x.shape[2:]) == cos.shape for x in (query, key))
    if not whole_heads or len(cos) != 1 or cos.requires_grad or sin.requires_grad:
        return original(*args)
    tokens_first = (x.squeeze(0).transpose(0, 1) for x in (query, key))
    return tuple(x.transpose(0, 1)[None] for x in Rotary.apply(compiled, *tokens_first, cos[0], sin[0]))
