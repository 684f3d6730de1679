"""The samplers' peer: one batched call of transformers' `generate`."""

from typing import Any

import torch


@torch.inference_mode()
def generate_groups(model: Any, prompts: torch.Tensor, rollouts: int, reply: int) -> None:
    """Sample `rollouts` replies of exactly `reply` tokens for each row of `prompts`."""
    ids = prompts.to(model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=True,
        top_k=0,
        eos_token_id=None,
        max_new_tokens=reply,
        num_return_sequences=rollouts,
    )
    assert output.shape == (len(ids) * rollouts, ids.shape[1] + reply)
