"""The sandbox's own faults are exceptions. A snippet's errors and timeouts are results."""


class SandboxError(RuntimeError):
    """No back end works here, or one failed. The message names the cause and, where there is one, the fix."""
