"""`treegym check`."""

import json
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING

from treegym.cli.flags import EnvFlags, Json
from treegym.errors import RunError, UserError
from treegym.system.terminal import console, plain

if TYPE_CHECKING:
    from treegym.authoring.checks import Result

_LABELS = {"passed": ("ok", "green"), "failed": ("FAIL", "bold red"), "skipped": ("skip", "dim")}


def check(
    env: str,
    /,
    *,
    limit: int = 16,
    seed: int = 0,
    timeout: float = 60,
    flags: EnvFlags | None = None,
    as_json: Json = False,
) -> None:
    """Test an environment against the contract. Exits 1 if a check fails.

    Parameters
    ----------
    env
        An environment's name or folder.
    limit
        How many tasks of each split to play.
    seed
        Chooses those tasks, and seeds their episodes.
    timeout
        The seconds after which one call counts as hung.
    """
    from treegym.authoring.checks import check_environment
    from treegym.config.loader import load_env_settings
    from treegym.rollout.loaded_env import check_settings
    from treegym.system import interrupts

    if limit < 1:
        raise UserError("--limit must be at least 1.")
    settings = load_env_settings(env, step_timeout=timeout, **(flags or EnvFlags()).env_arguments())
    check_settings(settings, scripted=True)

    async def run() -> list["Result"]:
        results = []
        async for result in check_environment(settings, limit, seed):
            _show(result, stderr=as_json)
            results.append(result)
        return results

    results = interrupts.run(run())
    failed = [result.check for result in results if result.status == "failed"]
    if as_json:
        print(json.dumps({"passed": not failed, "checks": [asdict(result) for result in results]}, indent=2))
    if failed:
        raise RunError(f"{env} failed: {', '.join(failed)}.")


def _show(result: "Result", stderr: bool) -> None:
    label, style = _LABELS[result.status]
    text = result.detail + (f"\nFix: {result.fix}" if result.fix else "")
    out = console(stderr)
    out.print(f"{label:<5}", style=style, end="")
    out.print(f"{result.check:<13}{textwrap.indent(plain(text), ' ' * 18).lstrip()}", soft_wrap=True)
