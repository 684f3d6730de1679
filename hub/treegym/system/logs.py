"""Where the `logging` records of treegym's packages go: to the user, and to the log in a run's folder.

A program that has set up `logging` gets them through its own handlers, at its own levels. Otherwise, and
under the `treegym` command, they go to stderr. The run's log gets notes and warnings either way.
"""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treegym.system import terminal

FILE_NAME = "run.log"

_UNSET = 1  # lets every record reach the handler, and is no level that a program would choose
_logs: list[Path] = []
_backlog: deque[str] = deque(maxlen=100)  # a run's first warnings come before its folder is open


class _Router(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = terminal.plain(record.getMessage()), None
        root, package = logging.getLogger(), logging.getLogger(record.name.partition(".")[0])
        chosen = logging.getLogger(record.name).getEffectiveLevel() != _UNSET
        shown = chosen or record.levelno >= (terminal.verbosity or logging.INFO)
        text = "Warning: " * (record.levelno == logging.WARNING) + terminal.plain(self.format(record))
        if shown or record.levelno >= logging.INFO:
            _write(text)
        if terminal.verbosity is None and any(map(_is_users, (*root.handlers, *package.handlers))):
            shown = False
        if shown:
            with suppress(OSError):  # the reader may be gone, as `tee` is after Ctrl-C; the run goes on
                print(text, file=sys.stderr, flush=True)
        if terminal.verbosity is None and (chosen or record.levelno >= root.level):
            for handler in root.handlers:
                if handler not in package.handlers and record.levelno >= handler.level:
                    handler.handle(record)


def route_logs() -> None:
    """Called once, on import."""
    router = _Router()
    for logger in map(logging.getLogger, ("treegym", "treegym_trainer", "treegym_sandboxes")):
        logger.addHandler(router)
        logger.setLevel(logger.level or _UNSET)
        logger.propagate = False  # the router does it, since propagation ignores the root logger's level


@contextmanager
def keeping_log(folder: Path) -> Iterator[None]:
    """Append the records to the folder's log, and the error that ends the block, if one does."""
    _logs.append(folder / FILE_NAME)
    try:
        _write(None)
        yield
    except BaseException as error:
        _write(terminal.plain(f"Stopped by {type(error).__name__}: {error}"))
        raise
    finally:
        _logs.remove(folder / FILE_NAME)


def _write(text: str | None) -> None:
    if text is not None:
        _backlog.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
    if _logs and _backlog:
        with suppress(OSError), _logs[-1].open("a", encoding="utf-8") as file:
            file.writelines(_backlog.popleft() for _ in range(len(_backlog)))


def _is_users(handler: logging.Handler) -> bool:
    """pytest adds handlers in every test, which is no choice of the program's."""
    return not isinstance(handler, _Router) and not type(handler).__module__.startswith("_pytest")
