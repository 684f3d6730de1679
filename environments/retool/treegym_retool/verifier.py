"""The process that runs math-verify. It forks for each socket that `grading.py` sends to its input.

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

import math_verify
import sympy
import sympy.physics.units  # `simplify` needs it, and it cannot be imported once `eval` is off
from sympy.parsing import sympy_parser

_MEMORY_BYTES = 1 << 30
_WALL_CLOCK_FACTOR = 20  # the limit is on processor time, so that a busy machine gives the same rewards
_LITERAL = re.compile(r"\s*(-?)\s*(?:Integer \((\d+) ?\)|Float \('([\d.eE+-]+)' ?\))\s*")


def compare(reference: str, answer: str) -> bool:
    return bool(math_verify.verify(_parse(reference), _parse(answer), timeout_seconds=None))


def _parse(text: str) -> list[Any]:
    # LaTeX only: math-verify's other extractor hands the text to Python's `eval`.
    config = math_verify.LatexExtractionConfig(boxed_match_priority=0)
    return math_verify.parse(
        f"\\boxed{{{text}}}", [config], extraction_mode="first_match", parsing_timeout=None
    )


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
    connection.sendall(b"1" if compare(reference, answer) else b"0")


def main() -> None:
    logging.disable()
    sympy_parser.eval_expr = read_literal
    compare("\\frac{\\sqrt{2}}{2} + x^2", "(1.5 - x) \\cdot 3")  # every fork inherits the warm caches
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
