"""What a snippet does is a result. Only our own faults are exceptions."""


class SandboxError(RuntimeError):
    """No back end works here, or one failed. The message names the cause and, where there is one, the fix."""
