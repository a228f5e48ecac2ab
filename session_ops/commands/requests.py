"""Declares the arguments of the `session` operations and of registering a model. A field's docstring is its help."""

import json
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from lora_ops.choices import DType, Quantization, Thinking
from lora_ops.launch.settings import Device, ImageSize, RemoteCodeOption
from mlkit_core.http_options import HttpOptions
from mlkit_core.operation import Flag, OneOrMany, Repeatable, Request, Text
from mlkit_core.page import PageRequest
from mlkit_core.spelling import flag
from session_ops.backends.interface import MAX_CHARACTERS, Prose, SamplingOptions

IDLE_SECONDS = 7 * 24 * 3600


def _as_json_text(value: Any) -> Any:
    """Turn an object or a list into JSON text, because an agent may send one where a command would give text."""
    return json.dumps(value) if isinstance(value, dict | list) else value


_AS_JSON = BeforeValidator(_as_json_text)
_ToolResult = Annotated[str, Field(max_length=MAX_CHARACTERS), _AS_JSON]


class _ConversationOptions(Request):
    """The options that are fixed when a conversation is created."""

    model: Annotated[Text | None, Flag("NAME|ID|DIR")] = None
    """A registered name, a Hub id or a folder. By default the adapter's base model, or SmolLM2-135M-Instruct."""
    adapter: Annotated[Text | None, Flag("DIR|ID")] = None
    """An adapter: its folder, or the id or name of its run or of a ClearML model."""
    system: Prose | None = None
    """The system prompt. By default the one that the adapter was trained with, or else the chat template's own."""
    idle_seconds: Annotated[int, Field(ge=1, le=10**9), Flag("SECONDS")] = IDLE_SECONDS
    """The conversation expires after this long without a turn. The default is a week."""
    device: Device = "auto"
    """Where a local model computes. auto takes a GPU if there is one."""
    dtype: DType = "auto"
    """A local model's dtype. auto is float32 on a CPU, and 16 bits on a GPU unless the model would overflow."""
    quantize: Quantization = "none"
    """nf4 holds a local model's layers in 4 bits."""
    tools: Annotated[Prose | None, _AS_JSON, Flag("FILE")] = None
    """The functions that the model may call: a JSON list in OpenAI's form, or a file that holds one."""
    thinking: Thinking = "auto"
    """The chat template's thinking mode. auto is as the adapter was trained, or else the template's default."""
    image_size: ImageSize = None
    """Reduce images to this longest side, in pixels. By default the adapter's."""


class CreateRequest(Repeatable, _ConversationOptions):
    """The arguments of `session create`."""


class SessionRequest(Request):
    """The argument that names an existing conversation."""

    session_id: Text
    """The conversation's id, or a unique prefix of it."""


class ShowRequest(PageRequest, SessionRequest):
    """The arguments of `session show`."""

    limit: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    """The most turns to give."""


class _ReplyOptions(RemoteCodeOption, SamplingOptions):
    """The options that may differ from one reply to the next."""

    no_worker: Annotated[bool, Flag(for_tools=False)] = False
    """Load the model in this process, not in the worker that keeps it warm."""


class GenerateRequest(Repeatable, _ReplyOptions, SessionRequest):
    """The arguments of `session generate`."""

    prompt: Annotated[Prose | None, Flag(from_stdin=True, unless="tool_result")] = None
    """The user's next message. Needed unless there is a tool_result."""
    image: Annotated[list[Text], OneOrMany, Field(max_length=32), Flag("FILE")] = []
    """An image for the prompt. It goes first, unless the prompt has <image> in its place."""
    compare: bool = False
    """Also give the base model's reply. Only the adapter's joins the conversation."""
    tool_result: Annotated[list[_ToolResult], OneOrMany] = []
    """What a tool returned: one for each of the last reply's tool_calls, in their order."""
    retry: Annotated[bool, Flag(for_commands=False, for_tools=False)] = False
    """A chat sets this for /retry, in place of a prompt. The new reply replaces the last turn's."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.prompt) == bool(self.tool_result) and not self.retry:
            raise ValueError(f"Give either a prompt or {flag('--tool-result')}")
        if self.image and not self.prompt:
            raise ValueError(f"{flag('--image')} needs a prompt")
        return self


class ChatRequest(_ReplyOptions, _ConversationOptions):
    """The arguments of `session chat`."""

    session_id: Text | None = None
    """A conversation to continue, in place of a new one."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.session_id and self.model_fields_set & _ConversationOptions.model_fields.keys():
            raise ValueError("A conversation that is continued keeps its model and its settings")
        return self


class _ServedModels(Request):
    """The options that say what a server offers."""

    model: Annotated[Text | None, Flag("NAME|ID|DIR")] = None
    """The base model: a registered name, a Hub id or a folder. By default the adapters' own."""
    adapter: Annotated[list[Text], OneOrMany, Flag("NAME=DIR|ID")] = []
    """An adapter's folder or its run's id, after the name that clients give as their model."""
    device: Device = "auto"
    """Where the model computes. auto takes a GPU if there is one."""
    dtype: DType = "auto"
    """The compute dtype. auto is float32 on a CPU, and 16 bits on a GPU unless the model would overflow."""
    quantize: Quantization = "none"
    """nf4 holds the layers in 4 bits. By default as the adapters were trained."""
    image_size: ImageSize = None
    """Reduce images to this longest side, in pixels. By default each adapter's own."""


class ServeModelsRequest(RemoteCodeOption, HttpOptions, _ServedModels):
    """The arguments of `session serve`."""

    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. With 0, a free one is chosen."""
    max_pending: Annotated[int, Field(ge=1)] = 256
    """The most replies that may be under way or waiting. A request for more is refused with 429."""


class UnregisterRequest(Request):
    """The argument of `models unregister`."""

    name: Annotated[str, Field(pattern=r"^\w[\w.:-]{0,99}$")]
    """The name, made of letters, digits and the characters . : - _"""


class RegisterRequest(UnregisterRequest):
    """The arguments of `models register`."""

    url: Annotated[Text | None, Flag("URL")] = None
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1."""
    model: Annotated[Text | None, Flag("ID|DIR")] = None
    """A Hub id or a folder. With {--url}, the endpoint's own name for the model, by default NAME."""
    adapter: Annotated[Text | None, Flag("DIR|ID")] = None
    """An adapter for a local model."""
    api_key_env: Annotated[Text | None, Flag("VARIABLE")] = None
    """The name of the environment variable that holds the endpoint's key. The key is read at each call."""
    overwrite: bool = False
    """Replace the name if it is already registered."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        # These are not checked by field validators, whose errors would repeat the value, which may be a secret.
        if self.url:
            _check_url(self.url)
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,99}", self.api_key_env):
            raise ValueError(
                f"{flag('--api-key-env')} takes the name of a variable, such as OPENAI_API_KEY, and not the key"
            )
        if not (self.url or self.model or self.adapter):
            raise ValueError(
                f"Give {flag('--url')} for an endpoint, or {flag('--model')} or {flag('--adapter')} for a local model"
            )
        if self.url and self.adapter:
            raise ValueError(f"{flag('--adapter')} is for a local model, so it cannot go with {flag('--url')}")
        if self.api_key_env and not self.url:
            raise ValueError(f"{flag('--api-key-env')} needs {flag('--url')}")
        return self


def _check_url(text: str) -> None:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError(f"{flag('--url')} must look like http://localhost:8000/v1")
    if url.username or url.password or url.query or url.fragment:
        raise ValueError(f"{flag('--url')} cannot hold credentials or a query; use {flag('--api-key-env')} for the key")
