"""`treegym view`."""

import logging
import os
import sys
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

logger = logging.getLogger(__name__)


def view(
    directory: Annotated[Path, Parameter(help="The --out folder of `profile` or `train`.")],
    /,
    *,
    port: Annotated[
        int, Parameter(help="The port on 127.0.0.1 (default: any free one).", show_default=False)
    ] = 0,
    no_browser: Annotated[bool, Parameter(help="Only print the address.")] = False,
) -> None:
    """Open the report of a profile or a training run. The page follows a run that is still going."""
    from treegym.report.server import ReportServer

    with ReportServer(directory, port) as server, suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        logger.info(f"Serving the report of {directory}. Ctrl-C stops.")
        if not no_browser:
            # Some browsers keep the call waiting until they close.
            threading.Thread(target=_open, args=(server.url, server.server_port), daemon=True).start()
        server.serve_forever()


def _open(url: str, port: int) -> None:
    # With no desktop, Python would start a text browser in this terminal, which cannot show the page.
    desktop = sys.platform != "linux" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    if not (desktop and webbrowser.open(url)):
        logger.info(
            f"No browser opened. Open {url}, from another machine after: ssh -L {port}:127.0.0.1:{port} HOST"
        )
