"""Reinforcement learning on treegym's environments, with each shared token computed once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treegym_trainer.run import train
    from treegym_trainer.tree import tree_logprobs

__all__ = ["train", "tree_logprobs"]

# Imported on first use, so that wrong input is refused before torch loads.
_LATE = {"train": "treegym_trainer.run", "tree_logprobs": "treegym_trainer.tree"}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'treegym_trainer' has no attribute {name!r}")
    return getattr(import_module(_LATE[name]), name)
