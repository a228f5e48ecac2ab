"""What the `session` operations return."""

from datetime import datetime
from typing import Any, Literal

from mlkit_core.operation import Result
from mlkit_core.page import Page
from session_ops.backends.interface import FinishReason, Reply, ToolCall


class Session(Result):
    session_id: str
    """The conversation's id."""
    model: str
    """The base model, or the endpoint's registered name."""
    adapter: str | None
    """The adapter's folder."""
    turns: int
    """The prompts that have been answered."""
    created: datetime
    """When it was created."""
    expires: datetime
    """When it ends, unless it has another turn by then."""


class SessionPage(Page[Session]):
    pass


class Turn(Result):
    turn: int
    """Its number, from 1."""
    prompt: str
    """What the user wrote; empty in a turn of tool results."""
    tool_results: list[str]
    """What the tools of the turn before returned."""
    reply: str
    """What the model answered."""
    tool_calls: list[ToolCall] = []
    """The tools that it called."""
    reasoning: str | None = None
    """What it thought first."""
    finish_reason: FinishReason
    """Why the reply ended."""


class Transcript(Page[Turn], Session):
    system: str | None
    """The system prompt."""
    tools: list[dict[str, Any]] | None
    """The functions that the model may call."""


class Unloaded(Result):
    unloaded: bool
    """Whether a worker was running."""


class Closed(Result):
    session_id: str
    """The conversation's id."""
    status: Literal["closed"] = "closed"
    """Its state, whether or not this call was the one to close it."""


class Generated(Reply):
    session_id: str
    """The conversation's id."""
    turn: int
    """This turn's number, from 1."""
    ran_in: Literal["worker", "process", "endpoint"]
    """Where the model ran."""
    base: Reply | None
    """The base model's reply, with compare."""
    warnings: list[str]
    """What was left out or rewritten."""


class UsableModel(Result):
    name: str
    """What to pass as model, or for an adapter as adapter."""
    kind: Literal["default", "local", "endpoint", "adapter"]
    """The default model, a registered local model or endpoint, or a finished run's adapter."""
    model: str
    """The base model, or the endpoint's own name for it."""
    adapter: str | None = None
    """The adapter's folder."""
    url: str | None = None
    """The endpoint's address."""
    api_key_env: str | None = None
    """The variable that holds the endpoint's key."""


class UsableModelPage(Page[UsableModel]):
    pass
