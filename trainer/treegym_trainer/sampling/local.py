"""The hub's entry points to a local model with fixed weights. Checking one does not import torch."""

import re
from importlib.util import find_spec
from pathlib import Path

from treegym.errors import UserError
from treegym.models.base import Model
from treegym.settings import ModelSettings
from treegym_trainer.loading import check_model_name
from treegym_trainer.sampling.base import open_policy


async def open_local_model(settings: ModelSettings) -> Model:
    return await open_policy(settings)


def check_local_model(settings: ModelSettings) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise UserError(
            f"The local model {settings.name!r} needs torch and transformers: install treegym's extra "
            "`train`. Or use a served model, with --base-url."
        )
    check_model_name(settings.name)
    cache_bytes(settings)
    custom_template(settings)
    if "" in settings.stop:
        raise UserError("An empty stop string would end every reply at once. Remove it from `stop`.")


def cache_bytes(settings: ModelSettings) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGT])i?B", settings.cache_memory.strip(), re.IGNORECASE)
    if not match:
        raise UserError(f"cache_memory is a size such as 512MB or 2GB, not {settings.cache_memory!r}.")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2].upper()) + 1))


def custom_template(settings: ModelSettings) -> str | None:
    """`chat_template` is Jinja source, or a file that holds some."""
    source = settings.chat_template
    if source is None:
        return None
    if "{{" not in source and "{%" not in source:
        try:
            source = Path(source).expanduser().read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise UserError(
                f"chat_template is neither Jinja source nor a file that can be read ({error}). "
                "Give the path of a .jinja file."
            ) from None
    return source
