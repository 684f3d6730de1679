"""Loads tau2 with no logging, no `.env` file and no network, and without litellm or pandas.

tau2's prompts and evaluators sit in modules that also import its model client (litellm) and its result
tables (pandas). The host makes all model calls, so the runtime installs neither, and a placeholder takes
the place of each for as long as those modules take to load.
"""

import importlib
import importlib.util
import os
import sys
import types
from typing import Any, NoReturn
from unittest import mock

from loguru import logger

_MODULES = ("tau2.data_model.simulation", "tau2.agent.llm_agent", "tau2.user.user_simulator")


def _no_model_client(*arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError("tau2's own model client is not installed: ask a role, with `host.chat`")


def _load() -> None:
    logger.disable("tau2")
    # tau2 would read any `.env` above its folder, and with it the user's keys.
    # This comes before the placeholders, because deepdiff looks for a real pandas.
    with mock.patch.dict(os.environ, PYTHON_DOTENV_DISABLED="1"):
        importlib.import_module("tau2.utils")

    placeholders: dict[str, dict[str, Any]] = {}
    if importlib.util.find_spec("pandas") is None:
        placeholders["pandas"] = {"DataFrame": object}
    if importlib.util.find_spec("litellm") is None:
        placeholders["tau2.utils.llm_utils"] = {"generate": _no_model_client}
    else:  # it would download a price list
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    for name, members in placeholders.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)
    try:
        for name in _MODULES:
            importlib.import_module(name)
    finally:
        for name in placeholders:
            del sys.modules[name]


_load()
