"""Calls users' reward and metric functions, which have TRL's signature, and reports their failures.

A function gets many replies at once. If it fails, it is called again for one row after another, to find the row.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, Self

from lora_ops.chat.prompts import Prompt
from lora_ops.data.message_images import for_a_file
from lora_ops.data.messages import Message
from lora_ops.data.records import list_names
from lora_ops.evaluation.function_file import FunctionFailure, FunctionFile, FunctionOutput
from lora_ops.evaluation.function_names import FunctionName
from lora_ops.evaluation.metrics import as_text
from mlkit_core.errors import BadInput, Failed
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from lora_ops.chat.parsing import ParsedReply

OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
"""A function can take these besides the data's columns, and `references` unless a column has that name."""


class GeneratedReply(NamedTuple):
    """Holds a reply in each of the forms that a score may need."""

    prompt: Prompt
    token_ids: list[int] | None
    """These end with the stop token, unless the reply was cut. An endpoint's reply has None."""
    text: str
    """This is all of the reply but its special tokens, with any reasoning."""
    parsed: "ParsedReply"


class UserFunctions:
    """Keeps the functions loaded for the length of a `with` block."""

    def __init__(self, functions: Sequence[FunctionName], timeout: float, progress: Progress) -> None:
        self._functions = functions
        self._timeout = timeout
        self._progress = progress
        self._files: dict[str, FunctionFile] = {}
        self._columns: list[str] = []

    def __enter__(self) -> Self:
        # Each file gets a process of its own, since two files may import different modules of the same name.
        with ExitStack() as stack:
            for file in dict.fromkeys(function.file for function in self._functions):
                names = [function.name for function in self._functions if function.file == file]
                self._files[file] = FunctionFile(file, names, self._timeout, self._progress)
                stack.callback(self._files[file].close)
            self._open_files = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    @property
    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of each file."""
        return {name: file.digest for name, file in self._files.items()}

    def use_columns_of(self, prompts: Sequence[Prompt]) -> None:
        """Learn which columns the data has, and refuse a function that needs another."""
        if not self._functions or not prompts:
            return
        columns = dict.fromkeys(name for prompt in prompts for each in prompt.originals for name in each.row.columns)
        self._columns = [name for name in columns if name not in OWN_ARGUMENTS]
        if hidden := [name for name in columns if name in OWN_ARGUMENTS]:
            self._progress.warn(f"A function does not see the column {hidden[0]}, since an argument has that name.")
        for function in self._functions:
            required = self._files[function.file].required_arguments[function.name]
            if missing := [name for name in required if name not in (*columns, *OWN_ARGUMENTS, "references")]:
                message = f"{function.without_folder} needs the argument {missing[0]}, which is no column of the data."
                hint = f"A function can take prompts, completions, completion_ids, and {list_names(self._columns)}."
                raise BadInput("bad_function", message, hint)

    def call(self, function: FunctionName, replies: Sequence[GeneratedReply], state: SimpleNamespace) -> FunctionOutput:
        """Return a function's values for the replies. It gets `state` as its `trainer_state`."""
        outcome = self._try_call(function, replies, state)
        if isinstance(outcome, FunctionOutput):
            return outcome
        if outcome.reply_index is not None:
            raise _error(function, outcome, [replies[outcome.reply_index]])

        by_row = [list(own) for _, own in groupby(replies, key=lambda reply: reply.prompt.row.where)]
        if len(by_row) > 1:
            self._progress.note(f"{function.without_folder} {outcome.clause}. It is now called for each row alone.")
            for own_replies in by_row:
                own_outcome = self._try_call(function, own_replies, state)
                if isinstance(own_outcome, FunctionFailure):
                    raise _error(function, own_outcome, own_replies)
        raise _error(function, outcome, replies)

    def _try_call(
        self, function: FunctionName, replies: Sequence[GeneratedReply], state: SimpleNamespace
    ) -> FunctionOutput | FunctionFailure:
        arguments = {name: [reply.prompt.row.fields.get(name) for reply in replies] for name in self._columns}
        if "references" not in arguments:
            arguments["references"] = [list(map(as_text, reply.prompt.references)) for reply in replies]
        arguments["prompts"] = [_prompt_argument(reply.prompt) for reply in replies]
        arguments["completions"] = list(map(_completion_argument, replies))
        arguments["completion_ids"] = [reply.token_ids for reply in replies]
        return self._files[function.file].call(function.name, arguments | {"trainer_state": state})


def _error(function: FunctionName, failure: FunctionFailure, replies: Sequence[GeneratedReply]) -> Failed:
    first_row = replies[0].prompt.row
    other_places = dict.fromkeys(reply.prompt.row.place for reply in replies if reply.prompt.row is not first_row)
    rows = f"{first_row.where} together with {list_names(other_places)}" if other_places else first_row.where
    hint = "Mend the function."
    if failure.has_timed_out:
        hint = f"Mend the function, or raise {flag('--function-timeout')}."
    elif replies[0].token_ids is None and "NoneType" in failure.clause:
        hint += " An endpoint does not give its tokens, so each of the completion_ids is None."
    elif failure.clause.startswith(("raised TypeError", "raised AttributeError")):
        form = "a list of messages" if first_row.has_turns else "a string"
        hint += f" Like this row's prompt, each of its completions is {form}."
    return Failed("function_failed", f"For {rows}, the function {function.without_folder} {failure.clause}.", hint)


def _prompt_argument(prompt: Prompt) -> str | list[Message]:
    """Return a prompt in the form that the data gives it in: as its messages, or as a string."""
    return for_a_file(prompt.messages) if prompt.row.has_turns and prompt.messages else prompt.text


def _completion_argument(reply: GeneratedReply) -> str | list[Message]:
    """Return a reply in the same form as its prompt."""
    if not reply.prompt.row.has_turns:
        return reply.text
    if not reply.parsed.calls:
        return [{"role": "assistant", "content": reply.text}]
    calls = [{"type": "function", "function": call._asdict()} for call in reply.parsed.calls]
    return [{"role": "assistant", "content": reply.parsed.text, "tool_calls": calls}]
