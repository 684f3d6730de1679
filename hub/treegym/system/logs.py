"""Where the `logging` records of treegym's packages go: to stderr, as plain text."""

import logging
import sys
from contextlib import suppress

from treegym.system.terminal import plain

_LOGGERS = [logging.getLogger(name) for name in ("treegym", "treegym_trainer", "treegym_sandboxes")]


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # the reader may be gone, as `tee` is after Ctrl-C; the run goes on
            print(label + plain(self.format(record)), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    """Called once, on import, so that Python callers see the same notes and warnings as the command shows."""
    handler = _Stderr()
    for logger in _LOGGERS:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
