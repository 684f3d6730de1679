"""`treegym compare`."""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from treegym.cli.flags import Json


def compare(
    a: Annotated[Path, Parameter(help="The folder of the profile before.")],
    b: Annotated[Path, Parameter(help="The folder of the profile after.")],
    /,
    *,
    top: Annotated[
        int,
        Parameter(help="List this many of the tasks that changed most.", validator=validators.Number(gte=0)),
    ] = 5,
    as_json: Json = False,
) -> None:
    """Compare two profiles task by task."""
    from treegym.profiling.comparison import compare_profiles
    from treegym.profiling.display import show_comparison

    comparison = compare_profiles(a, b, top)
    if as_json:
        print(json.dumps(comparison, indent=2))
    else:
        show_comparison(comparison)
