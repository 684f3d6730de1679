"""Finds layers that pass information between tokens without attention, from the model's structure.

Comparing outputs can miss them: freshly initialised, they add less than rounding does, and then they grow.
"""

from typing import Any

from torch import nn


def is_recurrent(model: Any) -> bool:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return "linear_attention" in kinds or any(
        isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1
        for module in model.get_decoder().modules()
    )
