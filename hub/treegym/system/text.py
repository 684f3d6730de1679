"""Turns the bytes of a user's file into text."""

import logging
import re
from pathlib import Path

from treegym.errors import UserError

logger = logging.getLogger(__name__)

# Each further candidate makes a wrong guess on a small file likelier, so rarer encodings must be named.
_CANDIDATES = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp932", "cp949"]
_CANDIDATES += ["gb18030", "big5", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"]
# The same bytes are `niño` in Windows-1252 and `nińo` in the rarer Windows-1250, which must win clearly.
_PRIOR: dict[str | None, float] = {"Windows-1250": 0.85}


def decode(data: bytes, name: object, encoding: str | None = None, fix: str = "Save it as UTF-8") -> str:
    """The text of the file `name`, with `\\n` for every line end. `fix` is the advice if it reads wrongly."""
    taken = encoding or _likeliest(data)
    try:
        text = re.sub(r"\r\r?\n|\r", "\n", data.decode(taken or "utf-8")).lstrip("\ufeff")
    except LookupError:
        raise UserError(f"Unknown encoding {taken!r}. Name one such as utf-8 or windows-1251.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{name}, line {line}: the text is not {taken or 'UTF-8'}. {fix}.") from None
    if not encoding and taken and not taken.lower().startswith(("ascii", "utf-8")):
        word = re.search(r"\b\w*?[^\0-\x7f].{0,20}|[^\0-\x7f].{0,20}", text)
        logger.warning(f"{name} is read as {taken}." + (f" Is {word[0]!r:.80} wrong? {fix}." if word else ""))
    return text


def _likeliest(data: bytes) -> str | None:
    from chardet import detect_all

    found = detect_all(data, ignore_threshold=True, max_bytes=len(data) + 1, include_encodings=_CANDIDATES)
    return max(found, key=lambda each: each["confidence"] * _PRIOR.get(each["encoding"], 1))["encoding"]


def read_template(source: str) -> str:
    """The setting `chat_template`, which is Jinja source or the path of a file that holds some."""
    try:
        is_jinja = "{{" in source or "{%" in source
        return source if is_jinja else decode(Path(source).expanduser().read_bytes(), source)
    except (OSError, ValueError) as error:
        raise UserError(
            f"chat_template is neither Jinja source nor a file that can be read ({error}). Check the path."
        ) from None
