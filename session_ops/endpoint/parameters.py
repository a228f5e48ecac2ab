"""Declares the parameters of the two kinds of request. Any other that would change a reply is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from mlkit_core.errors import BadInput
from mlkit_core.operation import OneOrMany
from mlkit_core.text import shortened
from session_ops.endpoint.errors import BadParameter, unsupported

_WITHOUT_EFFECT = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
"""These parameters concern billing, logging or speed, and never change a reply."""
_NEUTRAL_VALUES = {
    "best_of": 1,
    "frequency_penalty": 0,
    "functions": [],
    "logit_bias": {},
    "modalities": ["text"],
    "presence_penalty": 0,
    "stop": "",
    "suffix": "",
    "verbosity": "medium",
}
"""These parameters are not supported, but many clients always send them with the value that changes nothing."""

_TokenLimit = Annotated[int, Field(ge=1)]
_LikeliestCount = Annotated[int, Field(ge=0, le=20)]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _JsonSchema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type json_schema and the key json_schema go together")
        return self


class Parameters(BaseModel):
    """Holds the parameters that both kinds of request have. None stands for the model's own default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """As in vLLM, both 0 and -1 mean all tokens."""
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], OneOrMany, Field(max_length=16)] = []
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Read a request's body, and raise BadInput for its first problem."""
        try:
            given = from_json(body)
        except ValueError as error:
            raise BadInput("invalid_json", f"The body is not JSON: {error}.", "Send a JSON object.") from None
        if not isinstance(given, dict):
            raise BadInput("invalid_json", "The body is not an object.", "Send a JSON object.")
        try:
            return cls.model_validate({name: value for name, value in given.items() if _has_effect(name, value)})
        except ValidationError as error:
            raise _bad_parameter(error.errors()[0]) from None

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        """Return the JSON schema that a reply must follow, or None if it is free text."""
        if self.response_format.json_schema:
            return self.response_format.json_schema.content
        return {"type": "object"} if self.response_format.type == "json_object" else None


class ChatParameters(Parameters):
    """Holds the parameters of /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: _LikeliestCount = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionParameters(Parameters):
    """Holds the parameters of /v1/completions."""

    prompt: str | Annotated[list[Any], Field(min_length=1)]
    """This is one text or one list of token ids, or a list of those."""
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: _LikeliestCount | None = None
    echo: bool = False


def _has_effect(name: str, value: Any) -> bool:
    if value is None or name in _WITHOUT_EFFECT:
        return False
    return bool(value != _NEUTRAL_VALUES.get(name))


def _bad_parameter(problem: ErrorDetails) -> BadParameter:
    """Convert one of pydantic's validation errors into the error for the client."""
    name = str(problem["loc"][0])
    path = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return unsupported(path)
    if problem["type"] == "missing":
        return BadParameter(path, f"The parameter {path} is required.", "Add it.", code="missing_required_parameter")
    value = shortened(repr(problem["input"]), 100)
    reason = problem["msg"].removeprefix("Value error, ")
    return BadParameter(name, f"The parameter {name} cannot have the value {value}.", f"{reason}.")
