"""Isolation for model-written code."""

from treegym_sandboxes.errors import SandboxError
from treegym_sandboxes.pool import SandboxPool
from treegym_sandboxes.results import RunResult
from treegym_sandboxes.sandbox import Sandbox, Session, open_sandbox
from treegym_sandboxes.sizes import parse_size

__all__ = ["RunResult", "Sandbox", "SandboxError", "SandboxPool", "Session", "open_sandbox", "parse_size"]
