"""Runs an HTTP server behind a bearer token, limits on the rate and the body, and checks of Host and Origin."""

import hmac
import ipaddress
import math
import os
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import uvicorn
from mcp.server.transport_security import (
    RequestBodyLimitMiddleware,
    TransportSecurityMiddleware,
    TransportSecuritySettings,
)
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mlkit_core.errors import BadInput, Misconfigured, MlkitError, Unavailable
from mlkit_core.http_options import HttpOptions
from mlkit_core.spelling import flag
from mlkit_core.units import format_bytes

TOKEN_VARIABLE = "MLKIT_SERVE_TOKEN"
SHORTEST_TOKEN = 16
MAX_BODY_BYTES = 2**20

DescribeError = Callable[[MlkitError], dict[str, Any]]
"""This returns an error in the form that the server's clients expect under the key "error"."""


class GuardedPort:
    """Holds a listening socket and its token. Making one early shows a mistake before anything slow is done."""

    def __init__(self, options: HttpOptions) -> None:
        self._options = options
        self._token = _take_token(options.host)
        self.socket = _listen(options.host, options.port)
        self.url = f"http://{_bracketed(options.host)}:{self.socket.getsockname()[1]}"

    def server_for(
        self, app: ASGIApp, describe: DescribeError = MlkitError.document, max_body_bytes: int = MAX_BODY_BYTES
    ) -> uvicorn.Server:
        """Return a server that has the application behind the guards. Run it on `socket`."""
        guard = _Guard(app, self._token, self._options, describe, max_body_bytes)
        # uvicorn's own configuration of logging would close the handlers of every other library in the process.
        config = uvicorn.Config(guard, log_config=None, log_level="warning", timeout_graceful_shutdown=2)
        return uvicorn.Server(config)


def _take_token(host: str) -> str:
    """Return the bearer token, and remove it from the environment so that no run inherits it.

    Only a server on a loopback address may have none, and the token is then empty.
    """
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()
    if not token and _is_loopback(host):
        return ""
    if len(token) < SHORTEST_TOKEN:
        message = f"Serving on {host} needs a bearer token of at least {SHORTEST_TOKEN} characters."
        raise Misconfigured("token_required", message, f"Set {TOKEN_VARIABLE}, for example to: openssl rand -hex 24")
    return token


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        message = f"Cannot listen on {host} port {port}: {error.strerror}."
        raise BadInput("cannot_listen", message, f"Choose another {flag('--port')} or {flag('--host')}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each small response would otherwise wait 40 ms.
    return listener


class _Refusal(NamedTuple):
    status: int
    error: MlkitError
    headers: dict[str, str] | None = None


class _Guard:
    """Lets a request through only if it passes every check. The rate is limited by a bucket of a minute's requests."""

    def __init__(
        self, app: ASGIApp, token: str, options: HttpOptions, describe: DescribeError, max_body_bytes: int
    ) -> None:
        # The middleware also stops a body that does not declare its length.
        self._app = RequestBodyLimitMiddleware(app, max_body_bytes)
        self._max_body_bytes = max_body_bytes
        self._token = token.encode()
        self._names = TransportSecurityMiddleware(_allowed_names(options))
        self._describe = describe
        self._per_minute = options.rate_limit
        self._allowance = float(options.rate_limit)
        self._counted_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder: ASGIApp = self._app
        if scope["type"] == "http" and (refusal := await self._refusal(Request(scope))):
            responder = JSONResponse({"error": self._describe(refusal.error)}, refusal.status, refusal.headers)
        await responder(scope, receive, send)

    async def _refusal(self, request: Request) -> _Refusal | None:
        """Return why a request is refused, or None if it may go on."""
        error: MlkitError
        if not self._is_authorized(request.headers):
            error = Misconfigured("bad_credentials", "The token is missing or wrong.", "Send it as a bearer token.")
            return _Refusal(401, error, {"WWW-Authenticate": "Bearer"})
        if not self._take_from_bucket():
            message = f"The limit is {self._per_minute:,} requests a minute."
            error = Unavailable("rate_limited", message, "Wait, and try again.")
            return _Refusal(429, error, {"Retry-After": str(math.ceil(60 / self._per_minute))})
        if response := await self._names.validate_request(request):
            message = "The request's Host or Origin is not a name of this server."
            hint = f"Start the server with that name as {flag('--allow-host')}."
            error = Misconfigured("unknown_host", message, hint)
            return _Refusal(response.status_code, error)
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            message = f"The request's body is larger than {format_bytes(self._max_body_bytes)}."
            return _Refusal(413, BadInput("body_too_large", message, "Send less in one request."))
        return None

    def _is_authorized(self, headers: Headers) -> bool:
        if not self._token:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), self._token)

    def _take_from_bucket(self) -> bool:
        """Refill the bucket for the time that has passed, and take one request from it. Return False if it is empty."""
        now = time.monotonic()
        refill = (now - self._counted_at) * self._per_minute / 60
        self._allowance = min(self._per_minute, self._allowance + refill)
        self._counted_at = now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True


def _allowed_names(options: HttpOptions) -> TransportSecuritySettings:
    """Return the names that clients may reach the server by."""
    listens_everywhere = options.host in ("0.0.0.0", "::")
    own_name = socket.gethostname() if listens_everywhere else _bracketed(options.host)
    names = ["127.0.0.1", "localhost", "[::1]", own_name, *options.allow_host]
    hosts = [host for name in names for host in (name, f"{name}:*")]
    origins = [f"{scheme}://{host}" for host in hosts for scheme in ("http", "https")]
    return TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bracketed(host: str) -> str:
    """Return a host as a URL holds it, which for an IPv6 address is in square brackets."""
    return f"[{host}]" if ":" in host else host
