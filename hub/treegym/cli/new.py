"""`treegym new`."""

import shlex
from pathlib import Path

from treegym.envs import registry
from treegym.system.terminal import plain


def new(name: str, /) -> None:
    """Write a small environment package, which already passes its tests and `treegym check`.

    Parameters
    ----------
    name
        The environment's name, which is also the folder to create.
    """
    from treegym.authoring.scaffold import write_package

    folder = Path(name)
    files = write_package(folder)
    # A registered name wins over a folder, so then the folder must be spelt as a path.
    shadowed = any(package.name == str(folder) for package in registry.all_packages())
    env = shlex.quote(f"./{folder}" if shadowed else str(folder))
    lines = ["Wrote:", *(f"  {file}" for file in files), "Next:"]
    lines += [f"  treegym play {env}", f"  treegym check {env}", f"  pytest {env}"]
    print(plain("\n".join(lines)))
