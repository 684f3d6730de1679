"""Asks `verifier.py` about expressions, while the worker goes on serving its other episodes.

sympy can compute without end (`9^{9^{9^9}}`), and a signal handler cannot stop it off the main thread or
inside one long multiplication. So each question gets a process of its own, which the kernel ends.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


async def compare(reference: str, answer: str, seconds: float) -> bool | None:
    """Whether two expressions are equal. None if the comparison ran out of time or memory."""
    return await asyncio.get_running_loop().run_in_executor(
        _threads, _verifier.compare, reference, answer, seconds
    )


class _Verifier:
    """The warm process that forks for each comparison. It starts on first use, and ends with ours."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def compare(self, reference: str, answer: str, seconds: float) -> bool | None:
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as replies:
            with theirs, self._lock:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            if not replies.read(1):
                raise RuntimeError("the grading process did not start: see the worker's error output")
            ours.sendall(json.dumps([reference, answer, seconds]).encode() + b"\n")
            return {b"1": True, b"0": False}.get(replies.read(1))

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        path = [*filter(None, sys.path), str(Path(__file__).parents[1])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("verifier.py"))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
                start_new_session=True,
            )


_verifier = _Verifier()
_threads = ThreadPoolExecutor(8, thread_name_prefix="retool-grading")
