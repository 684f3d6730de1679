"""Reads a text file of tasks: unpacks and decodes it, and removes what is not part of the data."""

import gzip
import re
import zlib
from pathlib import Path

from treegym.errors import UserError
from treegym.system.text import decode
from treegym.tasks.files.rows import MAX_FILE_BYTES

_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_GZIP = b"\x1f\x8b"
_FENCE = re.compile(r"\s*```\w*\n")


def read_text(path: Path, name: str, encoding: str | None) -> str:
    """The file's text, with `\\n` for every line end. `name` is what errors call the file."""
    data = _read_bytes(path, name)
    if data.startswith(_ARCHIVES):
        raise UserError(f"{name} is a spreadsheet or a zip archive. Save the tasks as CSV, JSONL or Parquet.")
    text = decode(data, name, encoding, "Save the file as UTF-8, or name its --encoding")
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise UserError(
            f"{name}, line {line}: a zero byte, which a text file does not hold. "
            "Remove it, or save the tasks as JSONL, JSON, CSV, TSV or Parquet."
        )
    # Files joined end to end keep each one's byte-order mark, and DOS ends a file with Ctrl-Z.
    text = text.replace("\n\ufeff", "\n").removesuffix("\x1a")
    if (fence := _FENCE.match(text)) and text.rstrip().endswith("\n```"):  # pasted from a chat or a README
        return "\n" * fence[0].count("\n") + text.rstrip()[fence.end() : -3]
    return text


def _read_bytes(path: Path, name: str) -> bytes:
    too_large = UserError(f"{name} is larger than the limit of {MAX_FILE_BYTES:,} bytes. Use a part of it.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    data = bytearray()
    with path.open("rb") as file:
        stream = gzip.open(file) if file.peek(2).startswith(_GZIP) else file  # noqa: SIM115
        try:
            while chunk := stream.read(1 << 20):
                data += chunk
                if len(data) > MAX_FILE_BYTES:
                    raise too_large
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{name} is a damaged gzip file ({error}). Compress or fetch it again.") from None
    return bytes(data)
