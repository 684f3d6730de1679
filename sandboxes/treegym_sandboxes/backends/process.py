"""A guest that is a child of this process. It ends with its input, so also when this process is killed."""

import contextlib
import os
import signal
import subprocess
import threading

from treegym_sandboxes.errors import SandboxError


class GuestProcess:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        try:
            # In a new session it cannot use the terminal, and gets no Ctrl-C.
            self._process = subprocess.Popen(
                command,
                0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=environment,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            raise SandboxError(f"The sandbox could not start: {error}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._input, self._output, self._log = self._process.stdin, self._process.stdout, self._process.stderr
        self._closing = threading.Lock()

    def read(self) -> bytes:
        return self._output.read(1 << 16)

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        with contextlib.suppress(BrokenPipeError, ValueError):  # it has ended, or been closed
            while view:
                view = view[self._input.write(view) :]

    def allow_memory(self, memory: int) -> None:
        pass

    def error_output(self) -> str:
        self.close()
        with self._output, self._log:
            os.set_blocking(self._log.fileno(), False)
            text = (self._log.read() or b"")[-2000:].decode(errors="replace").strip()
        return text or f"It ended with code {self._process.returncode}."

    def close(self) -> None:
        with self._closing:
            self._input.close()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
