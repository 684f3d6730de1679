"""Logits in fp32 from half-precision hidden states and weights, for the trainer and the sampler alike.

Rounded to bf16, a logit near 20 is off by up to 0.06, and that error goes straight into its log-probability.
Matrix products already add up in fp32, so all that is needed is to get their result before it is rounded.
"""

import torch
from torch import Tensor

_BLOCK = 2**19  # numbers of the weight that a CPU takes at a time, so that they stay in its cache


def float32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`hidden @ weight.T + bias` in at least fp32, with no fp32 copy of the weight. It has no gradient.

    Args:
        hidden: (..., width). It is first rounded to the weight's dtype.
        weight: (vocabulary, width), in any floating dtype.
        bias: (vocabulary,), or None.

    Example:
        logprobs = float32_logits(hidden, model.lm_head.weight).log_softmax(-1)
    """
    rows, weight = hidden.detach().reshape(-1, hidden.shape[-1]).to(weight.dtype), weight.detach()
    with torch.autocast(weight.device.type, enabled=False):
        if weight.dtype.itemsize >= 4:
            logits = rows @ weight.T
        elif weight.is_cuda:
            logits = torch.mm(rows, weight.T, out_dtype=torch.float32)
        elif weight.is_cpu and weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
            logits = _with_remainder(rows, weight)
        else:
            logits = _in_blocks(rows, weight)
    if bias is not None:
        logits += bias.detach()
    return logits.view(*hidden.shape[:-1], len(weight))


def _with_remainder(rows: Tensor, weight: Tensor) -> Tensor:
    """The rounded product, plus what the rounding lost: 16 bits of precision for two bf16 products.

    A CPU has no `out_dtype`, and where it has bf16 instructions one fp32 product costs as much as five.
    """
    rounded = rows @ weight.T
    return rounded.float().add_(rounded.neg_().addmm_(rows, weight.T))


def _in_blocks(rows: Tensor, weight: Tensor) -> Tensor:
    rows = rows.float()
    logits = rows.new_empty(len(rows), len(weight))
    step = max(1, _BLOCK // weight.shape[1])
    for columns, block in zip(logits.split(step, 1), weight.split(step), strict=True):
        torch.mm(rows, block.float().T, out=columns)
    return logits
