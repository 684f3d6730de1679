"""Writes a new environment's package from `template/`. It never writes over anything."""

import re
from pathlib import Path
from string import Template

from treegym.errors import UserError
from treegym.runtimes.docker import DOCKERFILE

_TEMPLATES = Path(__file__).parent / "template"
_FOLDER_OF = {
    "pyproject.toml": ".",
    "README.md": ".",
    "__init__.py": "$package",
    "environment.py": "$package",
    "treegym.toml": "$package",
    "test_environment.py": "tests",
}
_TAKEN = ("sdk", "sandboxes", "trainer")  # treegym's own import packages


def write_package(folder: Path) -> list[Path]:
    """Create the environment that is named after `folder`, and return its files."""
    name = folder.name
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name) or name in _TAKEN:
        tidy = "-".join(re.findall(r"[a-z][a-z0-9]*|\d+", name.lower()))
        example = tidy if tidy[:1].isalpha() and tidy != name else "my-env"
        raise UserError(
            f"{name!r} cannot name an environment. Use lower-case letters, digits and hyphens, "
            f"such as {example}, and none of: {', '.join(_TAKEN)}."
        )
    values = {"name": name, "package": "treegym_" + name.replace("-", "_")}
    files = {folder / "Dockerfile": DOCKERFILE}
    for file, parent in _FOLDER_OF.items():
        text = (_TEMPLATES / f"{file}.template").read_text(encoding="utf-8")
        files[folder / Template(parent).substitute(values) / file] = Template(text).substitute(values)
    try:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists. Choose another name, or move it away.")
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from None
    return sorted(files)
