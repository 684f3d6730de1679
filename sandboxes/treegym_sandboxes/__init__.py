"""Isolation for model-written code."""

from treegym_sandboxes.sizes import parse_size

__all__ = ["parse_size"]
