import pytest
import torch

from treegym_trainer.models import logits
from treegym_trainer.models.logits import float32_logits


@pytest.mark.parametrize("native_bf16", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_logits_are_not_rounded_to_the_weights_dtype(monkeypatch, dtype, native_bf16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native_bf16)
    monkeypatch.setattr(logits, "_BLOCK", 64 * 70)
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (
        torch.randn(s, generator=generator).to(dtype) for s in [(2, 5, 64), (300, 64), 300]
    )
    expected = hidden.double() @ weight.double().T + bias.double()
    with torch.autocast("cpu", torch.bfloat16):
        found = float32_logits(hidden, weight, bias)
    assert found.dtype == torch.float32 and found.shape == (2, 5, 300)
    assert (found - expected).abs().max() < 3e-4
    assert (expected.bfloat16() - expected).abs().max() > 3e-2
