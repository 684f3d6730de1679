"""Finding or installing the Python environment that has vLLM."""

import logging
import shutil
import sys
from pathlib import Path

from treegym.errors import UserError
from treegym.trainer_api import build_once, create_venv, digest, home, run_uv
from treegym_trainer.sampling.servers.settings import VllmSettings

logger = logging.getLogger(__name__)


class VllmInstallError(UserError):
    """vLLM could not be installed, e.g. for lack of a network. `sampler = "auto"` falls back on this."""


def interpreter(vllm: VllmSettings) -> Path:
    """The Python that runs the servers: `vllm.python`, or else an environment that is built on first use.

    Raises `VllmInstallError` if `vllm.requirement` cannot be installed. No partial environment is kept.
    """
    if vllm.python:
        return Path(shutil.which(Path(vllm.python).expanduser()) or vllm.python).absolute()
    doing = f"install {vllm.requirement}"

    def build(folder: Path) -> None:
        logger.info(
            f"Installing {vllm.requirement} in an environment of its own. This is done once, and is large."
        )
        create_venv(folder, doing)
        run_uv("pip", "install", "--python", folder, "--", vllm.requirement, doing=doing, cwd=folder.parent)

    advice = "Use --sampler builtin, or set train.vllm.python to an interpreter that has vLLM."
    try:
        return build_once(home() / "vllm" / digest([vllm.requirement, sys.version]), build) / "bin" / "python"
    except UserError as error:
        raise VllmInstallError(f"{error}\n{advice}") from None
    except (ImportError, OSError) as error:  # no uv, or a cache folder that cannot be written
        raise VllmInstallError(f"Could not {doing}: {error}. {advice}") from None
