"""Starts the server of `mlkit serve`, over standard input and output or over HTTP."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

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

from .functions import function_files, served_functions
from .operations import ServeRequest
from .server import build_server


def serve(request: ServeRequest, progress: Progress) -> Silence:
    """Serve MCP until the client leaves or the process is interrupted."""
    http_options = request.model_fields_set & HttpOptions.model_fields.keys()
    if http_options and not request.http:
        raise BadInput("invalid_argument", f"{flag_name(min(http_options))} is for HTTP.", "Add --http.")
    # A function's file is named from the working folder of the command, and may lie outside the root.
    functions = served_functions(request.function)
    root = _enter_root(request.root, function_files(functions))
    server = build_server(request.model_copy(update={"function": list(functions.values())}))
    if request.http:
        _serve_http(server, request, progress)
    else:
        if sys.stdin.isatty():
            progress.note(f"Serving MCP on standard input and output, for {root}. Ctrl-C stops.")
        # The thread that reads standard input cannot be interrupted, and there is nothing to save.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        try:
            anyio.run(_serve_stdio, server)
        except* (BrokenPipeError, anyio.BrokenResourceError, anyio.ClosedResourceError):
            _exit_without_client()
    return Silence()


def _exit_without_client() -> NoReturn:
    """End at once, since the client has closed its pipes. Python would complain as it flushed them at exit."""
    os._exit(0)


def _enter_root(folder: str, code_files: Sequence[Path]) -> Path:
    """Make the folder the working folder, confine the tools to it, and return its full path."""
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise NotFound("root_not_found", f"There is no folder {folder}.", "Check --root.")
    if root == root.parent and folder == ".":  # Desktop applications start their servers in /.
        message = "The working folder is /, which would open every file to tools."
        raise BadInput("invalid_argument", message, "Give --root.")
    move_to(root)
    confine_to(root, code_files)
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
