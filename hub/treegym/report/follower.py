"""Reading a growing JSON Lines file a piece at a time, so that each line is parsed once."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


class Follower(ABC):
    """Starts again when the file was replaced or cut short, as a resumed run does to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode, self._end, self._last_line = 0, 0, b""
        self.reset()

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def take(self, line: bytes, offset: int) -> None: ...

    @contextmanager
    def caught_up(self) -> Iterator[BinaryIO]:
        """Take the new lines, and lend the open file, to which the offsets belong even if it is replaced."""
        if not self.path.exists():
            self._catch_up(empty := io.BytesIO(), 0)
            yield empty
            return
        with self.path.open("rb") as file:
            self._catch_up(file, os.fstat(file.fileno()).st_ino)
            yield file

    def _catch_up(self, file: BinaryIO, inode: int) -> None:
        file.seek(self._end - len(self._last_line))
        if inode != self._inode or file.read(len(self._last_line)) != self._last_line:
            self._inode, self._end, self._last_line = inode, 0, b""
            self.reset()
        file.seek(self._end)
        for line in file:
            if not line.endswith(b"\n"):
                break
            if not line.isspace():
                self.take(line, self._end)
            self._end, self._last_line = self._end + len(line), line
