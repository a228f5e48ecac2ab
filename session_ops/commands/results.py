"""Declares what the `session` operations return. The docstring of each field is its help text."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from mlkit_core.operation import Result
from mlkit_core.page import Page
from session_ops.backends.interface import FinishReason, Reply, ToolCall


class Session(Result):
    """A conversation, without its text."""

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


class NewSession(Session):
    """A conversation that has just been created."""

    warnings: list[str] = []
    """What the caller should know about its model."""


class SessionPage(Page[Session]):
    """One page of the open conversations."""


class Turn(Result):
    """A prompt, or the results of tool calls, with the model's reply."""

    turn: int
    """The turn's number, from 1."""
    prompt: str
    """What the user wrote; empty in a turn of tool results."""
    images: int = 0
    """The images that came with the prompt."""
    image_uris: Annotated[SkipJsonSchema[list[str]], Field(exclude=True)] = []
    """Only a row of training data holds the images themselves."""
    tool_results: list[str]
    """The results of the tool calls that the previous turn made."""
    reply: str
    """What the model answered."""
    tool_calls: list[ToolCall] = []
    """The tool calls that the model made."""
    reasoning: str | None = None
    """The model's reasoning before its reply."""
    finish_reason: FinishReason
    """Why the reply ended."""


class Transcript(Page[Turn], Session):
    """A conversation, with one page of its turns."""

    system: str | None
    """The system prompt."""
    tools: list[dict[str, Any]] | None
    """The functions that the model may call."""


class Unloaded(Result):
    """The outcome of asking the worker to exit."""

    unloaded: bool
    """Whether a worker was running."""


class Closed(Result):
    """A conversation that has been closed."""

    session_id: str
    """The conversation's id."""
    status: Literal["closed"] = "closed"
    """The conversation's state, whether or not this call was the one to close it."""


class Generated(Reply):
    """A reply that has been added to a conversation."""

    session_id: str
    """The conversation's id."""
    turn: int
    """This turn's number, from 1."""
    ran_in: Literal["worker", "process", "endpoint"]
    """Where the model ran."""
    base: Reply | None
    """The base model's reply, if {--compare} was given."""
    warnings: list[str]
    """The warnings, such as what mlkit left out or rewrote."""


class UsableModel(Result):
    """A model that a conversation can be created with."""

    name: str
    """The name to pass as {--model}, or for an adapter as {--adapter}."""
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
    """One page of the models that a conversation can be created with."""
