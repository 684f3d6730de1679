"""Output for people. Text from users and models is shown as text, never obeyed as markup or escape codes."""

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """`text` with its control characters spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def console(stderr: bool = False) -> "Console":
    """A rich console with markup off. Pass foreign text through `plain` too."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def note(text: str, end: str = "\n") -> None:
    """Progress or a warning, on stderr. Its reader may be gone, as `tee` is after Ctrl-C; the run goes on."""
    with suppress(OSError):
        print(plain(text), end=end, file=sys.stderr, flush=True)
