"""Tasks are identified by their content, since an id may be just a row number."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treegym.system.cache import digest


def content_hash(task_id: str, data: dict[str, Any]) -> str:
    content = {key: value for key, value in data.items() if key not in ("id", "tags")} or task_id
    return digest(content)


def match(left: Sequence[tuple[str, str]], right: Sequence[tuple[str, str]]) -> dict[int, int]:
    """Match the indices of two lists of (id, content hash). Ids only tell tasks of equal content apart."""
    exact = {task: place for place, task in enumerate(right)}
    by_content = {content: place for place, (_, content) in enumerate(right)}
    in_left, in_right = (Counter(content for _, content in side) for side in (left, right))
    pairs = {}
    for place, (task_id, content) in enumerate(left):
        if (task_id, content) in exact:
            pairs[place] = exact[task_id, content]
        elif in_left[content] == in_right[content] == 1:
            pairs[place] = by_content[content]
    return pairs
