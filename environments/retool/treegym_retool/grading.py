"""Whether an answer equals the reference. Plain numbers are compared here, and the rest by math-verify.

math-verify can compute without end (`9^{9^{9^9}}`), and its own time limit is a signal handler, which
works only on the main thread and never inside one long multiplication. So it runs in `verifier.py`, a
process for each comparison, while the worker goes on serving its other episodes.
"""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

_MAX_LENGTH = 1000
_NUMBER = re.compile(r"[-+]?([0-9]+|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]*)?")
_THOUSANDS = re.compile(r"(?<=\d)(\{,\}|,\\!|\\,| )(?=\d{3}(?!\d))")
_SIDE_BY_SIDE = re.compile(r"\d(\s|\\q?quad|\\[,;: ]|\\ldots)+\d(?!\d*/)")
_WITH_UNIT = re.compile(
    r"(\\?\$?[-+]?[\d,.]+)(?: (?!pi\b|squared|cubed|hundred|thousand|\w+illion)[A-Za-z]{2,})+"
)
_TEXT = re.compile(r"\\(?:text|mbox|math)[a-z]*\s*\{")
_DIGIT_OUTSIDE_EXPONENT = re.compile(r"(?<![\^\d])(?<!\^\{)\d")


async def equal(reference: str, answer: str, seconds: float) -> bool | None:
    """None if the comparison ran out of time or memory."""
    if answer == reference:
        return True
    if len(answer) > _MAX_LENGTH:
        return False
    reference, answer = _THOUSANDS.sub(",", reference), _THOUSANDS.sub(",", answer)
    expected, given = _plain_number(reference), _plain_number(answer)
    if expected is not None and given is not None:
        # Between these two cases lies math-verify's rounding to six places.
        if expected == given or abs(expected - given) > Fraction(1, 100_000):
            return expected == given
    elif _hedges(answer) and not _hedges(reference) and (expected is not None or _has_words(answer)):
        return False
    elif expected is not None and (counted := _WITH_UNIT.fullmatch(answer)):
        return await equal(reference, counted[1], seconds)
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_threads, _verifier.compare, reference, answer, seconds)


def _plain_number(text: str) -> Fraction | None:
    text = text.replace("\\$", "").strip("$ ")
    return Fraction(text.replace(",", "")) if len(text) <= _MAX_LENGTH and _NUMBER.fullmatch(text) else None


def _has_words(answer: str) -> bool:
    """Without them, numbers side by side may be one answer, such as a matrix or a mixed fraction."""
    return bool(re.search(r"\\(?:text|mbox)|\bor\b", answer))


def _hedges(answer: str) -> bool:
    """Spot lists that math-verify would read as one number, such as `18 \\text{ maybe 19}`."""
    if "or" in re.findall("[a-z]+", answer.lower()):
        return True
    result = answer.rstrip("= }").rpartition("=")[2]
    numbered = [part for part in _TEXT.split(result) if _DIGIT_OUTSIDE_EXPONENT.search(part)]
    return len(numbered) > 1 or bool(_SIDE_BY_SIDE.search(result))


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
                raise RuntimeError("the math-verify process did not start: see the worker's error output")
            ours.sendall(json.dumps([reference, answer, seconds]).encode() + b"\n")
            return {b"1": True, b"0": False}.get(replies.read(1))

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("verifier.py"))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )


_verifier = _Verifier()
_threads = ThreadPoolExecutor(8, thread_name_prefix="retool-grading")
