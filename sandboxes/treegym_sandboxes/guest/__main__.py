"""`python -m treegym_sandboxes.guest ISOLATION PROCESSES DISK OUTPUT`: serves runs over stdio."""

import gc
import os
import sys

from treegym_sandboxes.guest.isolation import ISOLATIONS
from treegym_sandboxes.guest.server import Server
from treegym_sandboxes.guest.warm import warm_up


def main() -> None:
    processes, disk, output = map(int, sys.argv[2:])
    isolation = ISOLATIONS[sys.argv[1]](processes, disk)
    gc.disable()
    warm_up()
    gc.freeze()  # a collection in a fork would copy every page that holds an object
    gc.enable()
    # The lines that a snippet printed before it was stopped must have left its buffer.
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    Server(isolation, output).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
