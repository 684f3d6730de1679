"""The hub's entry points to a local model with fixed weights. Checking one does not import torch."""

from treegym.errors import UserError
from treegym.trainer_api import Model, ModelSettings, read_template
from treegym_trainer.models.names import check_model_name
from treegym_trainer.sampling.opening import open_policy
from treegym_trainer.sampling.servers.settings import VllmRole


async def open_local_model(settings: ModelSettings) -> Model:
    return await open_policy(settings, vllm=settings.vllm if isinstance(settings, VllmRole) else None)


def check_local_model(settings: ModelSettings) -> None:
    check_model_name(settings.name)
    if settings.chat_template is not None:
        read_template(settings.chat_template)
    if "" in settings.stop:
        raise UserError("An empty stop string would end every reply at once. Remove it from `stop`.")
