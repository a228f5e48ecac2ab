"""Declares the options that mlkit's HTTP servers have in common."""

from typing import Annotated

from pydantic import Field

from mlkit_core.operation import CommaSeparated, Flag, Request, Text


class HttpOptions(Request):
    """The options that say where a server listens, and whom it answers."""

    host: Annotated[Text, Flag("ADDRESS")] = "127.0.0.1"
    """The address to listen on. Any but loopback needs a bearer token in MLKIT_SERVE_TOKEN."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8765
    """The port to listen on. With 0, a free one is chosen."""
    allow_host: Annotated[list[Text], CommaSeparated, Flag("NAME")] = []
    """Another name that clients reach this server by, for the Host and Origin checks."""
    rate_limit: Annotated[int, Field(ge=1)] = 12_000
    """Allow this many HTTP requests a minute, from all clients together."""
