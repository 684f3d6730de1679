"""A hardened container holds one run or session at a time, and is emptied and reused.

A stock container may not make namespaces, and allowing that would weaken it. So runs that overlap get
separate containers.
"""

import importlib.metadata
import secrets

from treegym_sandboxes import host_python
from treegym_sandboxes.backends.base import GUEST_ENVIRONMENT, guest_arguments
from treegym_sandboxes.docker.container import Container
from treegym_sandboxes.docker.engine import Engine
from treegym_sandboxes.docker.images import LAYERS, ImageRecipe, ensure_image
from treegym_sandboxes.guest.isolation import MAX_FILES
from treegym_sandboxes.limits import Limits

_WARM_INTERPRETER = 256 << 20
_RUNTIME_THREADS = 16


def sandbox_image(engine: Engine) -> str:
    """It has the host's versions of numpy and sympy, so that both back ends print the same."""
    pins = tuple(f"{name}=={importlib.metadata.version(name)}" for name in host_python.PACKAGES)
    sources = {host_python.GUEST_NAME: host_python.GUEST}
    return ensure_image(engine, ImageRecipe("sandbox", LAYERS, sources, pins))


class Docker:
    capacity = 1
    advice = "If TREEGYM_BASE_IMAGE is set, check that the image has Python 3.11 or newer as `python3`."

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._engine = Engine()
        try:
            self._image = sandbox_image(self._engine)
        except BaseException:
            self._engine.close()
            raise

    def launch(self) -> "_GuestContainer":
        return _GuestContainer(self._engine, self._image, self._limits)

    def close(self) -> None:
        self._engine.close()


class _GuestContainer:
    def __init__(self, engine: Engine, image: str, limits: Limits) -> None:
        # The guest stops a run at its limit, with a clear result. The container's limit backs that up.
        self._overhead = _WARM_INTERPRETER + limits.disk
        self._memory = limits.memory
        self._log = b""
        self._container = Container(
            engine,
            image,
            ["python3", *guest_arguments("container", limits)],
            environment=GUEST_ENVIRONMENT,
            memory=limits.memory + self._overhead,
            processes=limits.processes + _RUNTIME_THREADS,
            scratch=f"size={limits.disk},nr_inodes={MAX_FILES}",
            # The kernel counts a user's processes across containers.
            user=20_000 + secrets.randbelow(40_000),
            init=False,
        )

    def read(self) -> bytes:
        while chunk := self._container.read():
            if not chunk.is_log:
                return chunk.data
            self._log = (self._log + chunk.data)[-2000:]
        return b""

    def write(self, data: bytes) -> None:
        self._container.write(data)

    def allow_memory(self, memory: int) -> None:
        if memory != self._memory:
            self._container.set_memory(memory + self._overhead)
            self._memory = memory

    def error_output(self) -> str:
        self.close()
        return (
            self._log.decode(errors="replace").strip() or f"It ended with code {self._container.exit_code}."
        )

    def close(self) -> None:
        self._container.close()
