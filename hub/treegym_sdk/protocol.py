"""JSON-RPC 2.0 between host and worker, one message a line. Either end may call the other."""

import asyncio
import itertools
import json
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

PROTOCOL_VERSION = 1
MAX_LINE_BYTES = 64 << 20
MAX_REQUEST_BYTES = 16 << 20  # of an agent's call to the proxy

Handler = Callable[[str, dict[str, Any]], Awaitable[Any]]


class ProtocolError(Exception):
    """The stream holds something other than our messages, and cannot be trusted further."""


class RemoteError(Exception):
    """An exception at the other end. `kind` is its class's name."""

    def __init__(self, message: str, kind: str, trace: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.trace = trace


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON data: use text, numbers, lists and dictionaries")


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False)


def _encode(message: dict[str, Any]) -> bytes:
    line = _ENCODER.encode({"jsonrpc": "2.0", **message}).encode() + b"\n"
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"a message of {len(line) >> 20} MB is past the limit of {MAX_LINE_BYTES >> 20} MB")
    return line


class Peer:
    """One end of the stream. Pass what arrives to `feed`; what is to be sent goes to `write`."""

    def __init__(self, write: Callable[[bytes], object], handle: Handler) -> None:
        self._write = write
        self._handle = handle
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self._incoming = bytearray()
        self._ended: Exception | None = None

    def call(self, method: str, params: dict[str, Any]) -> "asyncio.Future[Any]":
        if self._ended:
            raise self._ended
        number = next(self._ids)
        line = _encode({"id": number, "method": method, "params": params})
        future = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._send(line)
        return future

    def feed(self, data: bytes) -> None:
        self._incoming += data
        if b"\n" in data:
            *lines, self._incoming = self._incoming.split(b"\n")
            for line in lines:
                self._receive(line)
        if len(self._incoming) > MAX_LINE_BYTES:
            raise ProtocolError(f"a line ran past the limit of {MAX_LINE_BYTES >> 20} MB")

    def end(self, error: Exception) -> None:
        """Fail every open and later call with `error`, and stop serving."""
        self._ended = self._ended or error
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(self._ended)
        self._waiting.clear()
        for task in self._serving:
            task.cancel()

    def _receive(self, line: bytearray) -> None:
        try:
            message = json.loads(line.decode())
            if "method" in message:
                task = asyncio.create_task(self._serve(message["id"], message["method"], message["params"]))
                self._serving.add(task)
                task.add_done_callback(self._serving.discard)
                return
            future = self._waiting[message["id"]]
            if future.cancelled():
                pass
            elif "error" in message:
                future.set_exception(RemoteError(message["error"]["message"], **message["error"]["data"]))
            else:
                future.set_result(message["result"])
            del self._waiting[message["id"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ProtocolError(f"not a protocol message: {bytes(line[:120])!r}") from None

    async def _serve(self, number: int, method: str, params: dict[str, Any]) -> None:
        try:
            line = _encode({"id": number, "result": await self._handle(method, params)})
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # Awaiting a cancelled task raises this too, and that call must still get its answer.
            if (
                isinstance(error, asyncio.CancelledError)
                and (task := asyncio.current_task())
                and task.cancelling()
            ):
                raise
            data = {"kind": type(error).__name__, "trace": traceback.format_exc()[-8000:]}
            line = _encode({"id": number, "error": {"code": 1, "message": str(error)[:4000], "data": data}})
        self._send(line)

    def _send(self, line: bytes) -> None:
        if not self._ended:
            self._write(line)
