"""Notices the images in a task, since environments and models are given text only."""

import json
import re
from typing import Any

WARNING = (
    "the task has an image or other media, and treegym handles only text, so the model may never see it. "
    "Remove the task, or describe the image in its text."
)

# As they look in JSON: a part of a chat message, inline data, and a placeholder or link in the text.
_IN_JSON = re.compile(
    r'"type": "(?:input_)?(?:image|audio|video)(?:_url)?"|data:(?:image|audio|video)/\w+;base64'
    r"|<image[ _]?\d*>|!\[[^\]]{0,200}\]\([^)\s]{1,500}\)|<img src="
)
_COLUMN = re.compile(r"image|img|picture|photo|figure|diagram|audio|video", re.IGNORECASE)
# A file, an address or base64. A column `image` may also name a container's image.
_VALUE = re.compile(
    r'\.(?:png|jpe?g|gif|webp|bmp|svg|wav|mp[34])\b|https?://|"bytes": "|"/9j/|"iVBOR', re.IGNORECASE
)


def has_media(task: dict[str, Any]) -> bool:
    if _IN_JSON.search(json.dumps(task)):
        return True
    return any(_COLUMN.search(column) and _VALUE.search(json.dumps(value)) for column, value in task.items())
