"""Starts the server of `mlkit serve`, over standard input and output or over HTTP."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings

from mlkit_core.confinement import confine_to
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.home import move_to
from mlkit_core.http_options import HttpOptions
from mlkit_core.http_server import GuardedPort
from mlkit_core.operation import Silence, flag_name
from mlkit_core.progress import Progress

from .operations import ServeRequest
from .server import build_server


def serve(request: ServeRequest, progress: Progress) -> Silence:
    """Serve MCP until the client leaves or the process is interrupted."""
    http_options = request.model_fields_set & HttpOptions.model_fields.keys()
    if http_options and not request.http:
        raise BadInput("invalid_argument", f"{flag_name(min(http_options))} is for HTTP.", "Add --http.")
    root = _enter_root(request.root)
    server = build_server(request)
    if request.http:
        _serve_http(server, request, progress)
    else:
        if sys.stdin.isatty():
            progress.note(f"Serving MCP on standard input and output, for {root}. Ctrl-C stops.")
        # The thread that reads standard input cannot be interrupted, and there is nothing to save.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        anyio.run(_serve_stdio, server)
    return Silence()


def _enter_root(folder: str) -> Path:
    """Make the folder the working folder, confine the tools to it, and return its full path."""
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise NotFound("root_not_found", f"There is no folder {folder}.", "Check --root.")
    if root == root.parent and folder == ".":  # Desktop applications start their servers in /.
        message = "The working folder is /, which would open every file to tools."
        raise BadInput("invalid_argument", message, "Give --root.")
    move_to(root)
    confine_to(root)
    return root


def _serve_http(server: Server[Any], options: HttpOptions, progress: Progress) -> None:
    port = GuardedPort(options)
    # The port's own guard checks Host and Origin, and knows the names that --allow-host adds.
    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    app = server.streamable_http_app(transport_security=unchecked)
    progress.note(f"Serving MCP at {port.url}/mcp")
    with suppress(KeyboardInterrupt):  # That is how a server is meant to end.
        port.server_for(app).run([port.socket])


async def _serve_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (reader, writer):
        # The SDK diverts file descriptor 1 only while it serves; this keeps a stray print off it through exit.
        sys.stdout = sys.stderr
        await server.run(reader, writer, server.create_initialization_options())
