"""Two changes to how the replica's mixers decode one token: one for speed, and one for exactness."""

import inspect
import math
from functools import cache, partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

_DELTA_RULE = "torch_recurrent_gated_delta_rule"


def decode_in_place(mixer: nn.Module, device: torch.device) -> None:
    """Give a gated delta net a step that makes three passes over its state, where transformers' makes seven
    and allocates five copies. That is most of a decoding step's time. flash-linear-attention's is kept."""
    if device.type == "cpu" or not find_spec("fla"):
        kind: Any = type(mixer)
        mixer.__class__ = _with_own_step(kind)


@cache
def _with_own_step(kind: type[nn.Module]) -> type[nn.Module]:
    """A subclass whose `forward` is the same code with one global name rebound, for the replica alone."""
    own: Any = inspect.unwrap(kind.forward)
    if _DELTA_RULE not in own.__code__.co_names:
        return kind
    names = own.__globals__ | {_DELTA_RULE: partial(_delta_rule, own.__globals__[_DELTA_RULE])}
    forward = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return type(kind.__name__, (kind,), {"forward": forward})


def _delta_rule(original: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """S ← decay · S + k ⊗ β (v − decay · kS), and the output qS. Inputs are [batch, 1, heads, size]."""
    state, log_decay = options.get("initial_state"), options["g"]
    usual = query.shape[1] == 1 and log_decay.ndim == 3 and options.get("use_qk_l2norm_in_kernel")
    if state is None or not usual or state.dtype != torch.float32 or not state.is_contiguous():
        return original(query, key, value, **options)
    with torch.autocast(state.device.type, enabled=False):
        both = torch.stack([key[:, 0], query[:, 0]], 2).float()
        both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)
        both = both.repeat_interleave(value.shape[2] // key.shape[2], 1).flatten(0, 1)
        k, q = both.split(1, 1)
        matrices = state.flatten(0, 1).mul_(log_decay.float().exp().reshape(-1, 1, 1))
        recalled, output = (both @ matrices).split(1, 1)
        change = (value.reshape(recalled.shape) - recalled) * options["beta"].reshape(-1, 1, 1)
        matrices.addcmul_(k.mT, change)
        output = (output + (q * k).sum(-1, keepdim=True) * change) * key.shape[-1] ** -0.5
    return output.view(value.shape).to(query.dtype), state


def limit_time_steps(mixer: Any) -> None:
    """Mamba-2 holds its time step within `time_step_limit`, but in transformers not when it decodes. So
    clamp the step's source: the last outputs of `in_proj`, to which it adds `dt_bias` before a softplus."""
    low, high = getattr(mixer, "time_step_limit", None) or (0, math.inf)
    if (low, high) == (0, math.inf) or not hasattr(mixer, "in_proj") or not hasattr(mixer, "dt_bias"):
        return
    low, high = (step + math.log(-math.expm1(-step)) if step > 0 else -math.inf for step in (low, high))

    def clamp(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.shape[1] == 1:
            bias = mixer.dt_bias
            steps = output[..., -len(bias) :]
            if hasattr(mixer, "mup_vector"):  # Falcon-H1 scales the outputs first
                scale = mixer.mup_vector[..., -len(bias) :]
                steps.copy_(steps.clamp((low - bias) / scale, (high - bias) / scale))
            else:
                steps.copy_(steps.clamp(low - bias, high - bias))

    mixer.in_proj.register_forward_hook(clamp)
