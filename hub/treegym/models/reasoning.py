"""Splitting a reply into its reasoning and its answer, so that an environment sees only the answer."""

from collections.abc import Sequence
from typing import NamedTuple


class Markers(NamedTuple):
    """What a model writes before and after its reasoning."""

    start: str
    end: str


THINK_TAGS = Markers("<think>", "</think>")
COMMON_MARKERS = (THINK_TAGS, Markers("[THINK]", "[/THINK]"), Markers("<|channel>thought", "<channel|>"))
"""For replies that come without their model's chat template. The trainer reads a local model's from that."""


def split_reasoning(
    text: str, markers: Sequence[Markers] = COMMON_MARKERS, opened: bool | None = None
) -> tuple[str | None, str]:
    """The reasoning, or None if there is none, and the answer. Reasoning that never ends leaves no answer.

    Args:
        text: What the model wrote.
        markers: The kinds that it may use, its own first.
        opened: Whether the prompt ended with the first kind's start. With None that is not known, and an end
            marker alone shows it.
    """
    body = text.lstrip()
    found = [markers[0]] if opened else [pair for pair in markers if body.startswith(pair.start)]
    if not found and opened is None:
        found = [pair for pair in markers if pair.end in body]
    if not found:
        return None, text
    reasoning, _, answer = body.removeprefix(found[0].start).partition(found[0].end)
    return reasoning.strip(), answer.lstrip()
