"""Reading what a model wrote. An answerer's text is reduced to one of three values, so none of it leaks."""

import re

from treegym_twenty_questions import words

_LEAD = re.compile(r"(?:(?:the|my|final) )*(?:answer|response|verdict)(?: is)? |(?:well|hm+|um|ah|oh|ok) ")
_UNSURE = re.compile(
    r"no (?:idea|clue|comment|answer|way (?:to|of)|one knows)\b|(?:yes (?:and |or )?no|no (?:and |or )?yes)\b"
)
_VERDICTS = dict.fromkeys(("yes", "yeah", "yep", "true", "correct"), True) | dict.fromkeys(
    ("no", "nope", "false", "incorrect"), False
)


def without_thinking(text: str) -> str:
    """What follows the reasoning, if any. A reply that was cut off while reasoning says nothing."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def verdict(text: str) -> bool | None:
    """Yes or no if the text opens with one, or closes with `Answer: yes` or the like. Otherwise None."""
    text = without_thinking(text)
    opening = " ".join(words.split(text[:200]))
    if lead := _LEAD.match(opening):
        opening = opening[lead.end() :]
    if _UNSURE.match(opening):
        return None
    closing = re.search(r"\banswer (?:is )?(yes|no)$", " ".join(words.split(text[-200:])))
    return _VERDICTS.get(closing[1] if closing else opening.partition(" ")[0])
