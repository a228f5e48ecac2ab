"""Streamable HTTP, behind its guards."""

import hmac
import ipaddress
import os
import socket
import time
from contextlib import suppress
from typing import Any

import uvicorn
from mcp.server import Server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mlkit_core.errors import BadInput, Misconfigured, MlkitError, Unavailable
from mlkit_core.progress import Progress

from .operations import ServeRequest

TOKEN_VARIABLE = "MLKIT_SERVE_TOKEN"
SHORTEST_TOKEN = 16
MAX_BODY_BYTES = 2**20


def serve_http(server: Server[Any], options: ServeRequest, progress: Progress) -> None:
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()  # so that no run inherits it
    if len(token) < SHORTEST_TOKEN and (token or not _is_loopback(options.host)):
        message = f"Serving on {options.host} needs a bearer token of at least {SHORTEST_TOKEN} characters."
        raise Misconfigured("token_required", message, f"Set {TOKEN_VARIABLE}, for example to: openssl rand -hex 24")
    app = server.streamable_http_app(transport_security=_checks(options), max_request_body_size=MAX_BODY_BYTES)
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family, backlog=1024)
    except OSError as error:
        message = f"Cannot listen on {options.host} port {options.port}: {error.strerror}."
        raise BadInput("cannot_listen", message, "Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
    progress.note(f"Serving MCP at http://{_bracketed(options.host)}:{listener.getsockname()[1]}/mcp")
    config = uvicorn.Config(Guard(app, token, options.rate_limit), log_level="warning", timeout_graceful_shutdown=2)
    with suppress(KeyboardInterrupt):  # which is how a server is meant to end
        uvicorn.Server(config).run([listener])


class Guard:
    """Requires the bearer token if there is one, and limits the rate with a bucket that holds a minute's requests."""

    def __init__(self, app: ASGIApp, token: str, per_minute: int) -> None:
        self._app = app
        self._token = token.encode()
        self._per_minute = per_minute
        self._allowance, self._counted_at = float(per_minute), time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if self._token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), self._token)
        ):
            error: MlkitError = Misconfigured(
                "bad_credentials", "The token is missing or wrong.", "Send it as a bearer token."
            )
            return JSONResponse({"error": error.document()}, 401, {"WWW-Authenticate": "Bearer"})
        now = time.monotonic()
        self._allowance = min(self._per_minute, self._allowance + (now - self._counted_at) * self._per_minute / 60)
        self._counted_at = now
        if self._allowance < 1:
            error = Unavailable(
                "rate_limited", f"The limit is {self._per_minute:,} requests a minute.", "Wait, and try again."
            )
            return JSONResponse({"error": error.document()}, 429, {"Retry-After": str(-(-60 // self._per_minute))})
        self._allowance -= 1
        return None


def _checks(options: ServeRequest) -> TransportSecuritySettings:
    """Given explicitly, because the SDK turns them off for any address but loopback."""
    own = [socket.gethostname()] if options.host in ("0.0.0.0", "::") else [_bracketed(options.host)]
    names = ["127.0.0.1", "localhost", "[::1]", *own, *options.allow_host]
    hosts = [host for name in names for host in (name, f"{name}:*")]
    origins = [f"{scheme}://{host}" for host in hosts for scheme in ("http", "https")]
    return TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
