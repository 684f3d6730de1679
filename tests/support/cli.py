import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "treegym"]


def treegym(*arguments, expect=0, env=None, **options):
    """Run the real command, and check its exit code."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        **options,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    if expect == 2:
        assert "Traceback" not in result.stderr
    return result
