"""The default runtime: a worker process in the environment's own virtual environment."""

import asyncio
import logging
import os
import sys
from pathlib import Path

from treegym.config.schema import EnvSettings
from treegym.envs.bundle import Bundle
from treegym.runtimes.base import Channel, Listener
from treegym.runtimes.process import start_process
from treegym.system.cache import build_once, digest
from treegym.system.home import home
from treegym.system.uv import create_venv, run_uv

logger = logging.getLogger(__name__)

# A worker sees only these variables of the host, so that no key reaches it.
_PASSED = (
    *("PATH", "HOME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LD_LIBRARY_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "OPENBLAS_CORETYPE"),
)
WORKER_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}


def build_venv(bundle: Bundle) -> Path:
    """The virtual environment for the bundle's requirements. Equal requirements share one."""

    def build(folder: Path) -> None:
        scratch, doing = folder.parent, f"build the runtime of {bundle.name}"
        create_venv(folder, doing)
        if bundle.requirements:
            logger.info(f"Installing the dependencies of {bundle.name}, on this first use only.")
            (scratch / "skip.txt").write_text("\n".join(bundle.skip_dependencies))
            options = ["--python", str(folder), "--excludes", "skip.txt"]
            run_uv("pip", "install", *options, "--", *bundle.requirements, doing=doing, cwd=scratch)

    key = digest([bundle.requirements, bundle.skip_dependencies, sys.base_prefix, sys.version])
    return build_once(home() / "venvs" / key, build)


class VenvRuntime:
    def __init__(self, bundle: Bundle, settings: EnvSettings) -> None:
        self._bundle = bundle

    async def prepare(self) -> None:
        self._python = await asyncio.to_thread(build_venv, self._bundle) / "bin" / "python"

    async def start(self, listener: Listener) -> Channel:
        variables = {name: os.environ[name] for name in _PASSED if name in os.environ}
        variables["PATH"] = os.pathsep.join([str(self._python.parent), variables.get("PATH", os.defpath)])
        variables |= {**WORKER_VARIABLES, "PYTHONPATH": str(self._bundle.source)}
        return await start_process([str(self._python), "-P", "-m", "treegym_sdk.worker"], variables, listener)

    async def close(self) -> None:
        pass
