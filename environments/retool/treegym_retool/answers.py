"""Finding the answer in a reply. Only text is handled here, in time linear in its length."""

import re

_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", re.DOTALL)
_ANSWER_LINE = re.compile(r"[\W_]{0,12}(?:final )?answer[*_ ]{0,4}[:：](.*)", re.IGNORECASE)
_DECORATION = re.compile(r"\\text|\\q?quad|\\[()\[\],;: ]|[\s${}*]")
_JOINERS = {",", ";", "/", "or", "and", ",or", ",and", "ormaybe", "orperhaps", "orpossibly", "and/or"}


def final_answer(reply: str) -> str | None:
    """The last `\\boxed{}`, else what follows `Answer:` on the last line, else None."""
    if (boxed := last_boxed(reply)) is not None:
        return boxed or None
    line = _ANSWER_LINE.fullmatch(reply.strip().rpartition("\n")[2].strip())
    return (line[1].strip("*_ \t").rstrip(".* ") or None) if line else None


def last_boxed(text: str) -> str | None:
    """What the last complete box holds. Boxes side by side, or joined by "or" or "and", are a list."""
    boxes: list[tuple[int, int, int]] = []  # where the command, the content and the closing brace are
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[1] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            if opening[1]:
                while boxes and boxes[-1][0] > opening.start():  # a box inside is part of this one
                    boxes.pop()
                boxes.append((opening.start(), opening.end(), token.start()))
    items = []
    while boxes:
        command, start, end = boxes.pop()
        items.append(text[start:end].strip())
        if boxes and not _joins(text[boxes[-1][2] + 1 : command]):
            break
    return ", ".join(dict.fromkeys(reversed(items))) if items else None


def _joins(gap: str) -> bool:
    joiner = _DECORATION.sub("", gap).lower()
    return joiner in _JOINERS if joiner else "\n" not in gap
