"""The hub's entry points to a local model with fixed weights. Checking one does not import torch."""

from pathlib import Path

from treegym.errors import UserError
from treegym.trainer_api import Model, ModelSettings
from treegym_trainer.models.names import check_model_name
from treegym_trainer.sampling.base import open_policy
from treegym_trainer.sampling.servers.settings import VllmRole


async def open_local_model(settings: ModelSettings) -> Model:
    return await open_policy(settings, vllm=settings.vllm if isinstance(settings, VllmRole) else None)


def check_local_model(settings: ModelSettings) -> None:
    check_model_name(settings.name)
    custom_template(settings)
    if "" in settings.stop:
        raise UserError("An empty stop string would end every reply at once. Remove it from `stop`.")


def custom_template(settings: ModelSettings) -> str | None:
    """`chat_template` is Jinja source, or a file that holds some."""
    source = settings.chat_template
    if source is None:
        return None
    if "{{" not in source and "{%" not in source:
        try:
            source = Path(source).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(
                f"chat_template is neither Jinja source nor a file that can be read ({error}). "
                "Give the path of a .jinja file."
            ) from None
    return source
