"""Finding or installing the Python environment that has vLLM."""

import shutil
import sys
from pathlib import Path

from treegym.errors import UserError
from treegym.trainer_api import cached_venv
from treegym_trainer.sampling.servers.settings import VllmSettings


class VllmInstallError(UserError):
    """vLLM could not be installed, e.g. for lack of a network. `sampler = "auto"` falls back on this."""


def interpreter(vllm: VllmSettings) -> Path:
    """The Python that runs the servers: `vllm.python`, or else an environment that is built on first use.

    Raises `VllmInstallError` if `vllm.requirement` cannot be installed. No partial environment is kept.
    """
    if vllm.python:
        return Path(shutil.which(Path(vllm.python).expanduser()) or vllm.python).absolute()
    name = vllm.requirement
    advice = "Use --sampler builtin, or set train.vllm.python to an interpreter that has vLLM."
    try:
        return cached_venv("vllm", [name, sys.version], [name], name) / "bin" / "python"
    except UserError as error:
        raise VllmInstallError(f"{error}\n{advice}") from None
    except (ImportError, OSError) as error:  # no uv, or a cache folder that cannot be written
        raise VllmInstallError(f"Could not install {name}: {error}. {advice}") from None
