"""The process that compares expressions. It forks for each socket that `verifier_client.py` sends.

The kernel ends a comparison that passes its limits, and the end of input ends them all.
"""

import contextlib
import json
import logging
import os
import re
import resource
import signal
import socket
from typing import Any

import sympy
import sympy.physics.units  # `simplify` needs it, and it cannot be imported once `eval` is off
from sympy.parsing import sympy_parser

from treegym_retool import expressions

_MEMORY_BYTES = 1 << 30
_WALL_CLOCK_FACTOR = 20  # the limit is on processor time, so that a busy machine gives the same rewards
_WARM_UP = [r"\frac{\sqrt{2}}{2} + x^2", r"(-1, 2\pi), y = 3"]
_LITERAL = re.compile(r"\s*(-?)\s*(?:Integer \((\d+) ?\)|Float \('([\d.eE+-]+)' ?\))\s*")


def read_literal(code: str, local_names: object, global_names: object) -> Any:
    """Stands in for sympy's one call of `eval`, which any string that reaches `sympify` would meet."""
    if not (literal := _LITERAL.fullmatch(code)):
        raise ValueError("only numbers are evaluated")
    sign, whole, decimal = literal.groups()
    return sympy.Integer(int(sign + whole)) if whole else sympy.Float(sign + decimal)


def _serve(connection: socket.socket) -> None:
    connection.sendall(b".")
    reference, answer, seconds = json.loads(connection.makefile("rb").readline())
    # Neither signal has a handler, so each ends the process wherever it is.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, _WALL_CLOCK_FACTOR * seconds)
    with contextlib.suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    connection.sendall(b"1" if expressions.equal(reference, answer) else b"0")


def main() -> None:
    logging.disable()
    sympy_parser.eval_expr = read_literal
    for sample in _WARM_UP:  # every fork inherits the parser's warm caches
        expressions.equal(sample, "(1.5 - x) \\cdot 3")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(connection)
                finally:
                    os._exit(0)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
