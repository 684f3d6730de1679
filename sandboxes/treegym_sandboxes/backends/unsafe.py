"""No isolation: a snippet can do whatever the user can. Never chosen unless asked for by name."""

import os
import sys
import tempfile

from treegym_sandboxes.backends.base import GUEST_ENVIRONMENT, guest_arguments
from treegym_sandboxes.backends.process import GuestProcess
from treegym_sandboxes.errors import SandboxError
from treegym_sandboxes.host_python import guest_packages
from treegym_sandboxes.limits import Limits


class Unsafe:
    capacity = 64
    advice = "Check that this Python can import numpy and sympy."

    def __init__(self, limits: Limits) -> None:
        if sys.platform != "linux":
            raise SandboxError(
                "The unsafe back end needs Linux. Install Docker, and use the docker back end."
            )
        self._command = [sys.executable, *guest_arguments("none", limits)]
        roots = [folder.parents[name.count("/")] for name, folder in guest_packages().items()]
        self._environment = GUEST_ENVIRONMENT | {
            "PATH": os.defpath,
            "TMPDIR": tempfile.gettempdir(),
            "PYTHONPATH": os.pathsep.join(map(str, dict.fromkeys(roots))),
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        }

    def launch(self) -> GuestProcess:
        return GuestProcess(self._command, self._environment)

    def close(self) -> None:
        pass
