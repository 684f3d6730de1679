"""One snippet after another in each sandbox, against a fresh `python -c`, `docker exec` and `docker run`."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

from benchmarks.harness import REPEATS, Figure, median_seconds
from treegym_sandboxes import Sandbox, SandboxError, open_sandbox
from treegym_sandboxes.backends.docker import sandbox_image
from treegym_sandboxes.docker.container import Container
from treegym_sandboxes.docker.engine import LABEL, Engine

# Not what the sandbox warms up on, so sympy's cache does not hold the answer.
SYMPY = "import sympy\nx = sympy.Symbol('x')\nprint(sympy.solve(x**2 - 5*x + 6, x))"
SNIPPETS = {"sympy": (SYMPY, "[2, 3]\n"), "print(1 + 1)": ("print(1 + 1)", "2\n")}
_BATCH = 10

Runner = Callable[[str], str]


def run(quick: bool) -> Iterator[Figure]:
    time = functools.partial(_milliseconds, repeats=1 if quick else REPEATS)
    fresh = {name: time(_command([sys.executable]), name) for name in SNIPPETS}
    for backend in ("bwrap", "docker"):
        try:
            box = open_sandbox(backend)
        except SandboxError as error:
            print(f"Leaving out {backend}: {error}", file=sys.stderr)
            continue
        with box:
            # In batches, so that forking ahead and cleaning up are in the time too.
            ours = {name: time(functools.partial(_in_sandbox, box), name, _BATCH) for name in SNIPPETS}
        for name, ratio, target, meaning in (
            ("sympy", fresh["sympy"] / ours["sympy"], ">= 8", "peer's time over ours"),
            (
                "print(1 + 1)",
                ours["print(1 + 1)"] / fresh["print(1 + 1)"],
                "<= 1.5",
                "our time over the peer's",
            ),
        ):
            yield Figure(
                f"{backend} sandbox, {name}",
                ours[name],
                fresh[name],
                "python -c",
                "ms",
                ratio,
                target,
                meaning,
            )
        if backend == "docker":
            with _docker_commands() as peers:
                for peer_name, peer in peers.items():
                    for name in SNIPPETS:
                        theirs = time(peer, name)
                        label = f"docker sandbox against {peer_name}, {name}"
                        yield Figure(label, ours[name], theirs, peer_name, "ms", theirs / ours[name])


def _milliseconds(runner: Runner, name: str, batch: int = 1, *, repeats: int) -> float:
    code, expected = SNIPPETS[name]

    def work() -> None:
        for _ in range(batch):
            if (printed := runner(code)) != expected:
                raise RuntimeError(f"{name} printed {printed!r}, not {expected!r}")

    work()
    return 1000 * median_seconds(work, repeats) / batch


def _in_sandbox(box: Sandbox, code: str) -> str:
    return box.run(code).stdout


def _command(prefix: list[str]) -> Runner:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return lambda code: subprocess.check_output([*prefix, "-c", code], text=True, env=variables)


@contextlib.contextmanager
def _docker_commands() -> Iterator[dict[str, Runner]]:
    with contextlib.closing(Engine()) as engine:
        image = sandbox_image(engine)
        waiting = ["python3", "-c", "import sys; sys.stdin.read()"]
        idle = Container(
            engine, image, waiting, environment={}, memory=1 << 30, processes=64, scratch="size=1m"
        )
        once = [
            "docker",
            "run",
            "--rm",
            "--network=none",
            f"--label={LABEL}={engine.owner}",
            image,
            "python3",
        ]
        yield {"docker exec": _command(["docker", "exec", idle.id, "python3"]), "docker run": _command(once)}
