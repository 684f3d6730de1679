"""This process's one connection to Ray: opened for its first user and closed after its last."""

import asyncio
import importlib.util
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from treegym.errors import UserError

_ANSWER_SECONDS = 10
_CLOSE_SECONDS = 30
_LOCAL_STORE_BYTES = 256 << 20  # only messages pass through it
# Under `uv run`, Ray would otherwise upload the working folder and install the project again.
_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_PRIVATE_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Ray on loopback on Linux too
    "RAY_worker_niceness": "0",  # at Ray's 15, anything else on the machine starves the environments
}
_FORMS = "Give --ray the HOST:PORT of the cluster's head, `auto` for this machine's cluster, or `local`."

_users: list[str] = []
_connection = ExitStack()


class NodeLost(Exception):
    """An actor has gone, usually with its node."""


async def call_actor(actor: Any, method: str, *arguments: Any, **options: Any) -> Any:
    """Raises what the method raised, as it would have here, or `NodeLost`."""
    from ray.exceptions import RayError, RayTaskError

    try:
        return await getattr(actor, method).remote(*arguments, **options)
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise NodeLost(" ".join(str(error).split())[-500:]) from None


async def close_actor(actor: Any) -> None:
    """Let the actor's `close` clean up, and end it."""
    import ray

    try:
        with suppress(NodeLost, TimeoutError):
            await asyncio.wait_for(call_actor(actor, "close"), _CLOSE_SECONDS)
    finally:
        ray.kill(actor)


def check_ray(address: str) -> None:
    """The checks that need no connection."""
    if address not in ("local", "auto"):
        _host_and_port(address)
    if importlib.util.find_spec("ray") is None:
        raise UserError("--ray needs Ray. Install treegym with its `ray` extra, on every node.")


def is_connected() -> bool:
    return bool(_users)


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Does nothing for None. If the caller has run `ray.init` itself, that connection is used and kept."""
    if address is None:
        yield
        return
    if not _users:
        _connect(address)
    elif address != _users[0]:
        raise UserError(f"One process cannot use both Ray clusters {_users[0]} and {address}. Choose one.")
    _users.append(address)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            with _keeping_signals():
                _connection.close()


@contextmanager
def private_cluster() -> Iterator[None]:
    """A cluster that is started within this listens on loopback, and contacts nothing outside.

    Ray has no option for the latter. With usage statistics and the dashboard both off, it still starts
    the dashboard's process, which asks the cloud providers' metadata services where it is running.
    """
    from unittest.mock import patch

    with patch.dict(os.environ, _VARIABLES | _PRIVATE_VARIABLES):
        from ray._private import node, ray_constants

        with (
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(node.Node, "start_api_server"),
        ):
            yield


def _connect(address: str) -> None:
    check_ray(address)
    if address not in ("local", "auto"):
        _check_reachable(address)
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    import ray

    if ray.is_initialized():
        return
    options: dict[str, Any] = {"logging_level": "ERROR", "log_to_driver": False}
    with _keeping_signals(), ExitStack() as stack:
        if address == "local":
            stack.enter_context(private_cluster())
            options |= {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES}
        stack.callback(ray.shutdown)
        try:
            ray.init(address, **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise UserError(
                f"Cannot join the Ray cluster `{address}`: {error}\n"
                "This machine must be one of its nodes (`ray start`), with the same Python and Ray."
            ) from None
        _connection.push(stack.pop_all())


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        url = urlsplit(f"//{address}")
        if url.hostname and url.port and url.netloc == address and not url.username:
            return url.hostname, url.port
    except ValueError:
        pass
    raise UserError(f"{address!r} is not a Ray address that treegym can use. {_FORMS}")


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        socket.create_connection(_host_and_port(address), _ANSWER_SECONDS).close()
    except OSError as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}). {_FORMS}") from None


@contextmanager
def _keeping_signals() -> Iterator[None]:
    """Ray makes SIGTERM exit at once, where a run must save first."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
