"""Defines how an operation is declared. Its command, MCP tool, JSON document and man page all derive from that."""

import difflib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import by_front_end, flag
from mlkit_core.text import digest_of, shortened

Text = Annotated[str, Field(min_length=1)]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""This lets a list of one string be given as that string."""


def _split_commas(value: Any) -> Any:
    """Split "a,b" or ["a,b", "c"] into names. Any other value is left for pydantic to refuse."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    names = [name.strip() for name in ",".join(items).split(",")]
    return [name for name in names if name]


CommaSeparated = BeforeValidator(_split_commas)
"""This lets a list of names be given as one string with commas."""


def always(request: object) -> bool:
    """Return True for any request, as the `needs_torch` of an operation that cannot do without torch."""
    return True


def flag_name(name: str) -> str:
    """Return the usual flag for a field, such as --max-length. In a message, pass that to `spelling.flag`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flag:
    """Says how a request's field is offered, where its type does not. Put it in the field's `Annotated`."""

    metavar: str | None = None
    """Help shows this word for the value, such as FILE."""
    negatable: bool = False
    """If this is set, the switch also has a form that begins with --no-."""
    name: str | None = None
    """The flag has this name. By default it is the field's name with dashes."""
    from_stdin: bool = False
    """If this is set, a positional argument that is missing or is - is read from standard input."""
    unless: str | None = None
    """If the field with this name is given, a missing argument is not read from standard input."""
    for_commands: bool = True
    """If this is False, the command has no flag for the field."""
    for_tools: bool = True
    """If this is False, the MCP tool has no argument for the field."""
    toolset: str | None = None
    """The tool has the argument only if the server offers this toolset."""
    command_help: str = ""
    """The command line adds these sentences to the field's help. Tools do not show them."""


ConfigT = TypeVar("ConfigT")


class _Document(BaseModel):
    """The base class of requests and results."""

    def pick(self, config: type[ConfigT], **others: Any) -> ConfigT:
        """Build the dataclass `config` from this model's fields of the same names. Values in `others` win."""
        config_fields = {each.name for each in fields(config)}  # type: ignore[arg-type]
        values = {name: getattr(self, name) for name in config_fields & type(self).model_fields.keys()}
        return config(**(values | others))


class Request(_Document):
    """The flat arguments of an operation. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def flag_of(cls, name: str) -> Flag:
        """Return how a field is offered, with its flag's name filled in. An unknown field gets the defaults."""
        metadata = cls.model_fields[name].metadata if name in cls.model_fields else ()
        declared = next((item for item in metadata if isinstance(item, Flag)), Flag())
        return replace(declared, name=declared.name or flag_name(name))

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], label: Callable[[str], str | None] | None = None) -> Self:
        """Validate `arguments`, and raise BadInput for the first problem.

        `label` spells a field's name as the user wrote it. By default a field is named by its flag.
        """
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            problem = error.errors()[0]
        # This is outside the except block, so that a traceback does not show pydantic's copy of the arguments.
        raise cls._bad_input(problem, label or cls._spelled_flag)

    @classmethod
    def _spelled_flag(cls, name: str) -> str:
        return flag(str(cls.flag_of(name).name))

    @classmethod
    def _bad_input(cls, problem: ErrorDetails, label: Callable[[str], str | None]) -> BadInput:
        """Convert one of pydantic's validation errors into mlkit's."""
        reason = problem["msg"].removeprefix("Value error, ")
        hint = by_front_end(
            command_line=f"Run the command with {flag('--help')} to see what it accepts.",
            tool="Check the arguments against the input schema.",
        )
        is_about_one_field = bool(problem["loc"])
        if not is_about_one_field:
            return BadInput("invalid_argument", f"{reason}.", hint)

        name = str(problem["loc"][0])
        if problem["type"] == "missing":
            return BadInput("missing_argument", f"{label(name)} is required.", hint)
        if problem["type"] == "extra_forbidden":
            if isinstance(problem["input"], dict):
                hint = "Give each setting at the top level, and not within a section or an object."
            elif similar := difflib.get_close_matches(name, cls.model_fields, n=1):
                hint = f"Did you mean {similar[0]}?"
            return BadInput("unknown_argument", f"{label(name)} is not known.", hint)
        value = shortened(repr(problem["input"]), 100)
        reason = reason[0].lower() + reason[1:]
        return BadInput("invalid_argument", f"{label(name)} cannot be {value}: {reason}.", hint)


class Repeatable(Request):
    """A request that may carry an id, which makes it safe to retry."""

    request_id: Annotated[Annotated[str, Field(min_length=1, max_length=200)] | None, Flag("ID")] = None
    """Any unique text. A retry with it gets the first result."""

    def arguments_digest(self) -> str:
        """Return a hash of what is asked for, without the arguments that only say how or where it runs."""
        return digest_of(self.model_dump_json(exclude_defaults=True, exclude={"queue", "no_worker", "session_id"}))

    def request_key(self) -> str | None:
        """Return a key that is the same for a retry and for no other request, or None without a request id."""
        return self.request_id and f"{type(self).__name__} {self.arguments_digest()}"

    def id_was_used(self) -> BadInput:
        """Return the error for a request id that was used before with other arguments."""
        message = f"The request id {self.request_id} was already used with other arguments."
        return BadInput("request_id_reused", message, "Give each new request an id of its own.")


class Result(_Document):
    """What an operation returns. Non-finite numbers become null in JSON."""

    model_config = ConfigDict(use_attribute_docstrings=True, ser_json_inf_nan="null", defer_build=True)

    def exit_code(self) -> int:
        """Return the command's exit code. A result that can report a failed check overrides this."""
        return 0


class Fragment(Result):
    """A piece of a result's text, emitted as it is written."""

    text: str


class DataLine(Result):
    """One line of JSON for standard output, emitted by a command that writes its data there instead of to a file."""

    content: dict[str, Any]


class Silence(Result):
    """A result that prints nothing. Every rank but the first returns it, and so does a server."""


@dataclass(frozen=True, kw_only=True)
class Safety:
    """What a caller may assume about an operation, in MCP's terms."""

    read_only: bool
    destructive: bool
    idempotent: bool
    open_world: bool


RequestT = TypeVar("RequestT", bound=Request)
ResultT = TypeVar("ResultT", bound=Result)


@dataclass(frozen=True, kw_only=True)
class Operation(Generic[RequestT, ResultT]):
    """Declares one thing that mlkit can do, for both the command line and the MCP server.

    `mlkit_core.spelling` says how its help texts name flags, commands and other tools.
    """

    command: str | None
    """The command has this noun and verb, such as "tasks list". With None there is only a tool."""
    tool: str | None
    """The MCP tool has this name. With None there is only a command."""
    description: str
    """This is the command's help. Its first sentence is the summary in a list of commands."""
    guidance: str = ""
    """This is the tool's description: what it does, when to choose it, what must come first and what it returns."""
    request: type[RequestT]
    result: type[ResultT]
    safety: Safety
    handler: str
    """This names the handler as `module:function`. It is imported only when the operation runs."""
    positional: tuple[str, ...] = ()
    """The command takes these fields as arguments rather than as options."""
    examples: tuple[str, ...] = ()
    """Each example is what follows the command's name on a command line."""
    headings: Mapping[str, str] = field(default_factory=dict)
    """This groups the options in a long help. It maps each heading to its fields' names, separated by spaces."""
    needs_torch: Callable[[RequestT], bool] = lambda request: False
    """This returns whether the handler may import torch for a request. If it says no, that import fails."""
    is_heavy: Callable[[RequestT], bool] = lambda request: False
    """This returns whether a server should run a request in a process of its own, even without torch."""
    may_be_long: bool = False
    """If this is set, the tool has the argument `background`, with which it returns an id to wait for."""
    tool_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The tool uses these defaults instead of the request's."""
    toolset: str | None = None
    """The tool belongs to this toolset. By default that is the noun of its command."""
    main_arguments: tuple[str, ...] = ()
    """The tool's schema lists these arguments first."""
    tool_requires: tuple[str, ...] = ()
    """The tool's schema marks these arguments as required, though the request leaves them optional."""

    def run(self, request: RequestT, progress: Progress) -> ResultT:
        """Import the handler and call it. A result that has warnings gets every one that the handler gave."""
        handler: Callable[[RequestT, Progress], ResultT] = pkgutil.resolve_name(self.handler)
        with progress.collecting_warnings() as given, progress.as_current_caller():
            result = handler(request, progress)
        own = getattr(result, "warnings", None)
        if own is None:
            return result
        return result.model_copy(update={"warnings": own + [each for each in given if each not in own]})
