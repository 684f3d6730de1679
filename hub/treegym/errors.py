"""The three ways in which things go wrong: the user's input, one episode, or the whole run."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Wrong input. The message names the cause and the fix; the command exits 2."""


class RunError(RuntimeError):
    """A run that cannot go on. The message names the cause; the command exits 1."""


class EpisodeFailure(RuntimeError):
    """A fault of ours, not the model's. The episode gets no reward, and is counted under `cause`."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(f"{cause}: {detail}")
        self.cause = cause
        self.detail = detail

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.cause, self.detail)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    by_folded = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def unknown(kind: str, name: str, known: Iterable[str], where: str = "") -> UserError:
    """The error for a misspelt name: `unknown("option", "sise", options, "for frozenlake")`."""
    names = sorted(known)
    message = f"Unknown {kind} {name!r}{' ' if where else ''}{where}."
    if not names:
        return UserError(f"{message} There are none: leave it out.")
    message += f" Did you mean {nearest(name, names)!r}?"
    return UserError(f"{message} Choose from: {', '.join(names)}." if 1 < len(names) <= 16 else message)


def check_format(kind: str, found: object, known: int, path: object) -> None:
    """Refuse stored data that a newer treegym wrote, or that treegym did not write."""
    if not isinstance(found, int):
        raise UserError(f"{path} is not a treegym {kind}: it has no format_version.")
    if found > known:
        raise UserError(
            f"{path} has {kind} format {found}, newer than this treegym knows ({known}). Upgrade treegym."
        )
