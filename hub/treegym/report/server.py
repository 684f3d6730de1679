"""The server behind `treegym view`. It listens on loopback, gives out only the report, and writes nothing."""

import json
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from treegym.errors import UserError
from treegym.report.contents import Contents
from treegym.report.page import render

# A page from elsewhere can point its own name at loopback, and would then read the transcripts.
_OWN_NAMES = ("127.0.0.1", "localhost")


class ReportServer(ThreadingHTTPServer):
    def __init__(self, directory: Path, port: int = 0) -> None:
        self._contents = Contents(directory)
        self._lock = threading.Lock()
        self._latest: dict[str, Any] = {}
        self.latest()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"Cannot listen on port {port} ({error}). Give another --port, or none."
            ) from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/"

    def latest(self) -> dict[str, Any]:
        with self._lock:
            if (stamp := self._contents.stamp()) != self._latest.get("stamp"):
                self._latest = self._contents.read() | {"stamp": stamp}
            return self._latest


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer

    def do_GET(self) -> None:
        path, _, known_stamp = self.path.partition("?")
        if self.headers.get("Host", "").lower().partition(":")[0] not in _OWN_NAMES:
            return self._send(HTTPStatus.FORBIDDEN, f"Open {self.server.url}")
        if path not in ("/", "/report.html", "/data.json"):
            return self._send(HTTPStatus.NOT_FOUND, f"Open {self.server.url}")
        try:
            data = self.server.latest()
        except (UserError, OSError) as error:
            return self._send(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if path != "/data.json":
            return self._send(HTTPStatus.OK, render(data), "text/html")
        news = None if data["stamp"] == known_stamp else data
        return self._send(HTTPStatus.OK, json.dumps(news, separators=(",", ":")), "application/json")

    def _send(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode(errors="backslashreplace")
        with suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The page asks for news every few seconds, which is not worth a line each."""
