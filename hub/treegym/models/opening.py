"""From settings to a model. Local models come from the trainer, through entry points."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any

from treegym.config.schema import ModelSettings
from treegym.errors import UserError
from treegym.models.base import Model
from treegym.models.function import FunctionModel
from treegym.rollout.recorder import BoundRole

_GROUP = "treegym.models"


def check_model(settings: ModelSettings) -> None:
    """Refuse a local model that cannot be loaded, without loading it."""
    if settings.base_url is None and settings.name not in ("oracle", "idle"):
        _from_trainer("check", settings)(settings)


async def open_model(settings: ModelSettings) -> Model:
    if settings.base_url is not None:
        from treegym.models.served import ServedModel

        return ServedModel(settings)
    if settings.name in ("oracle", "idle"):
        raise UserError(f"`{settings.name}` cannot play here. Name a model, or leave the role unbound.")
    return await _from_trainer("local", settings)(settings)


async def open_role(role: ModelSettings | Callable[..., Any], timeout: float | None = None) -> BoundRole:
    if isinstance(role, ModelSettings):
        return BoundRole(await open_model(role), local=role.base_url is None)
    return BoundRole(FunctionModel(role, timeout), local=False)


def _from_trainer(name: str, settings: ModelSettings) -> Any:
    found = importlib.metadata.entry_points(group=_GROUP, name=name)
    if not found or not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise UserError(
            f"Running {settings.name} locally needs torch and transformers: install treegym with its `train` "
            "extra. For a served model pass --base-url; `oracle` and `idle` need nothing."
        )
    return found[name].load()
