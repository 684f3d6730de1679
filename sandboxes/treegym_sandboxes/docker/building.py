"""What every image build needs: a name from its content, and a lock on that name."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def content_tag(name: str, content: object) -> str:
    return f"treegym/{name}:{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}"


def image_id(api: Any, tag: str) -> str | None:
    from docker.errors import NotFound

    try:
        return api.inspect_image(tag)["Id"]
    except NotFound:
        return None


@contextlib.contextmanager
def build_lock(image: str) -> Iterator[None]:
    """Whoever waits here finds the image built. Two users do not wait for each other, and both succeed."""
    from filelock import FileLock

    name = hashlib.sha256(f"{os.environ.get('DOCKER_HOST')} {image}".encode()).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"treegym-image-{os.getuid()}-{name}.lock")):
        yield
