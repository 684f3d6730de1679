"""Runs a server for as long as the process that started it lives: `supervisor.py SCRATCH COMMAND...`.

It leads a process group of its own. When its input ends, which it does however the parent dies, it removes
the scratch folder and ends that group. It does the same, but keeps the folder, when the server exits.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_SECONDS = 5


def main(scratch: str, *command: str) -> None:
    over, orphaned = threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def watch_parent() -> None:
        os.read(0, 1)
        orphaned.set()
        over.set()

    def watch_server() -> None:
        print(f"The server exited with code {server.wait()}.", flush=True)
        over.set()

    watchers = [threading.Thread(target=watch, daemon=True) for watch in (watch_parent, watch_server)]
    for watcher in watchers:
        watcher.start()
    over.wait()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    watchers[1].join(_GRACE_SECONDS)
    if orphaned.is_set():
        with suppress(OSError):
            shutil.rmtree(scratch)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
