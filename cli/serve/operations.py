"""Declares the `serve` command."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mlkit_core.http_options import HttpOptions
from mlkit_core.operation import CommaSeparated, Flag, OneOrMany, Operation, Safety, Silence, Text

Toolset = Literal["optimize", "tasks", "models", "session", "manage"]
_DEFAULT_TOOLSETS: list[Toolset] = ["optimize", "tasks", "models", "session"]


class ServeRequest(HttpOptions):
    """The options of the MCP server."""

    http: bool = False
    """Serve streamable HTTP at /mcp, in place of standard input and output."""
    toolsets: Annotated[list[Toolset], CommaSeparated, Field(min_length=1), Flag("NAMES")] = _DEFAULT_TOOLSETS
    """The groups of tools to offer. Only with manage can a tool update, clone or enqueue a task."""
    read_only: bool = False
    """Hide and refuse every tool that writes."""
    root: Annotated[Text, Flag("DIR")] = "."
    """The only folder, besides mlkit's own, that tools read and write. Relative paths start from it."""
    max_runs: Annotated[int, Field(ge=1, le=64)] = 1
    """Let this many training runs go on at once. Later ones wait in a queue."""
    function: Annotated[list[Text], OneOrMany, Flag("FILE.py:FUNCTION")] = []
    """A reward or metric function of yours, which tools can then use by its name."""


OPERATIONS: tuple[Operation[Any, Any], ...] = (
    Operation(
        command="serve",
        tool=None,
        description="Offer these operations to agents, as MCP tools. It holds no state, so it can restart at any time.",
        request=ServeRequest,
        result=Silence,
        safety=Safety(read_only=False, destructive=False, idempotent=True, open_world=True),
        handler="mlkit_cli.serve.transports:serve",
        examples=("--root ~/project", "--http --read-only --toolsets tasks,models", "--function rewards.py:is_polite"),
    ),
)
