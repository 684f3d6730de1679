"""A text file's characters, whichever encoding and line ends it was saved with."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from treegym.errors import UserError
from treegym.tasks.files.limits import MAX_FILE_BYTES

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_GZIP = b"\x1f\x8b"
_FENCE = re.compile(r"\s*```\w*\n")
# A long run of high bytes is Cyrillic, Greek or Asian text. The others are UTF-8's accents and punctuation,
# which show that the file is UTF-8 with some damage.
_NOT_WINDOWS_1252 = re.compile(rb"[\x80-\xff]{5}|[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def read_text(path: Path, name: str) -> str:
    """The file's text, with `\\n` for every line end. `name` is what errors call the file."""
    data = _read_bytes(path, name)
    if data.startswith(_ARCHIVES):
        raise UserError(f"{name} is a spreadsheet or a zip archive. Save the tasks as CSV, JSONL or Parquet.")
    text = _decode(data, name)
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise UserError(
            f"{name}, line {line}: a zero byte, which a text file does not hold. "
            "Remove it, or save the tasks as JSONL, JSON, CSV, TSV or Parquet."
        )
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined end to end keep each one's byte-order mark, and DOS ends a file with Ctrl-Z.
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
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


def _decode(data: bytes, name: str) -> str:
    encoding = next((found for mark, found in _MARKS.items() if data.startswith(mark)), None) or _unmarked(
        data
    )
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        position = error.start
    if encoding is None and not _NOT_WINDOWS_1252.search(data):
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError as error:
            position = error.start
    line = data.count(b"\n", 0, position) + 1
    raise UserError(
        f"{name}, line {line}: the text is not all UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8."
    )


def _unmarked(data: bytes) -> str | None:
    """UTF-16 with no byte-order mark, known by the zero half of each ASCII character."""
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if even == odd or min(even, odd) * 4 > max(even, odd) or max(even, odd) * 5 < len(data[:4096]):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"
