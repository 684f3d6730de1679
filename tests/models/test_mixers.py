"""A recurrent or convolutional layer that goes on from a state gives what it gives on the whole sequence."""

import pytest
import torch

from tests.support.tiny import HYBRIDS, random_hybrid, random_model
from treegym_trainer.models.mixers import find_mixers, run_mixer


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_mixer_goes_on_from_its_state(architecture):
    mixer = find_mixers(random_hybrid(architecture))[0]
    hidden = torch.randn(2, 14, 32, generator=torch.Generator().manual_seed(0))
    state, outputs = None, []
    with torch.no_grad():
        for part in hidden.split([1, 9, 1, 3], dim=1):
            output, state = run_mixer(mixer, part, state)
            outputs.append(output)
        torch.testing.assert_close(torch.cat(outputs, 1), mixer(hidden), atol=1e-4, rtol=1e-4)


def test_plain_attention_has_no_mixers():
    assert find_mixers(random_model("llama")) == find_mixers(random_model("gpt2")) == []
