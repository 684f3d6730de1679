"""Output for people. Text from users and models is shown as text, never obeyed as markup or escape codes."""

import logging
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

verbosity: int | None = None
"""The least `logging` level that the `treegym` command shows. None when treegym is used as a library."""


def plain(text: object) -> str:
    """`text` with its control characters spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def console(stderr: bool = False) -> "Console":
    """A rich console with markup off. Pass users' and models' text through `plain` too."""
    from rich.console import Console

    quiet = stderr and verbosity == logging.WARNING
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False)
