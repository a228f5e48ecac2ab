"""Calls users' reward functions, which have TRL's signature, in a process of their own.

A function gets many replies at once. If it fails, it is called again for one row after another, to find the row.
"""

import base64
import os
import pickle
import signal
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, Self

from lora_ops.chat.prompts import Prompt
from lora_ops.data.messages import Message
from lora_ops.data.records import list_names
from lora_ops.evaluation.function_names import FunctionName
from mlkit_core.errors import BadInput, Failed
from mlkit_core.process import Child
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from lora_ops.chat.parsing import ParsedReply

OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
"""A function can take these besides the data's columns."""
MIN_LOADING_SECONDS = 120


class GeneratedReply(NamedTuple):
    """Holds a reply in each of the forms that a score may need."""

    prompt: Prompt
    token_ids: list[int]
    """These end with the stop token, unless the reply was cut."""
    text: str
    """This is all of the reply but its special tokens, with any reasoning."""
    parsed: "ParsedReply"


class FunctionOutput(NamedTuple):
    """Holds what one call has given."""

    values: list[float | None]
    metrics: dict[str, list[float]]
    """The function passed these to `log_metric`."""
    extras: dict[str, list[str]]
    """The function passed these to `log_extra`, with a value for each reply."""


class _Failure(NamedTuple):
    clause: str
    """This follows the function's name in a message."""
    reply_index: int | None = None
    has_timed_out: bool = False


class UserFunctions:
    """Owns the process in which the functions run, for the length of a `with` block."""

    def __init__(self, functions: Sequence[FunctionName], timeout: float, progress: Progress) -> None:
        self.digests: dict[str, str] = {}
        """This has the SHA-256 of each file, as it was when it was loaded."""
        self._functions = functions
        self._timeout = timeout
        self._progress = progress
        self._child: Child | None = None
        self._required: dict[str, list[str]] = {}
        self._columns: list[str] = []

    def __enter__(self) -> Self:
        if self._functions:
            self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.stop()

    def use_columns_of(self, prompts: Sequence[Prompt]) -> None:
        """Learn which columns the data has, and refuse a function that needs another."""
        if not self._functions:
            return
        columns = dict.fromkeys(name for prompt in prompts for name in prompt.row.columns)
        self._columns = [name for name in columns if name not in OWN_ARGUMENTS]
        if hidden := [name for name in columns if name in OWN_ARGUMENTS]:
            self._progress.warn(f"A function does not see the column {hidden[0]}, since an argument has that name.")
        for function in self._functions:
            if missing := [name for name in self._required[function.name] if name not in (*columns, *OWN_ARGUMENTS)]:
                message = f"{function.without_folder} needs the argument {missing[0]}, which is no column of the data."
                hint = f"A function can take prompts, completions, completion_ids, and {list_names(self._columns)}."
                raise BadInput("bad_function", message, hint)

    def call(self, function: FunctionName, replies: Sequence[GeneratedReply], state: SimpleNamespace) -> FunctionOutput:
        """Return a function's values for the replies. It gets `state` as its `trainer_state`."""
        outcome = self._try_call(function, replies, state)
        if isinstance(outcome, FunctionOutput):
            return outcome
        if outcome.reply_index is not None:
            raise self._error(function, outcome, [replies[outcome.reply_index]])

        by_row = [list(own) for _, own in groupby(replies, key=lambda reply: reply.prompt.row.where)]
        if len(by_row) > 1:
            self._progress.note(f"{function.without_folder} {outcome.clause}. It is now called for each row alone.")
            for own_replies in by_row:
                own_outcome = self._try_call(function, own_replies, state)
                if isinstance(own_outcome, _Failure):
                    raise self._error(function, own_outcome, own_replies)
        raise self._error(function, outcome, replies)

    def _try_call(
        self, function: FunctionName, replies: Sequence[GeneratedReply], state: SimpleNamespace
    ) -> FunctionOutput | _Failure:
        child = self._child or self._start()
        arguments = {name: [reply.prompt.row.fields.get(name) for reply in replies] for name in self._columns}
        arguments["prompts"] = [_prompt_argument(reply.prompt) for reply in replies]
        arguments["completions"] = list(map(_completion_argument, replies))
        arguments["completion_ids"] = [reply.token_ids for reply in replies]
        # A column may hold values that JSON has no form for, such as dates.
        child.send(base64.b64encode(pickle.dumps((function, arguments | {"trainer_state": state}))).decode())
        try:
            result = child.result(self._progress, self._timeout)
        except TimeoutError:
            self._kill()
            return _Failure(f"did not return within {self._timeout:g} s", has_timed_out=True)
        except Failed as death:
            self._kill()
            return _Failure(f"crashed ({death.message.rstrip('.').lower()})")
        if "problem" in result:
            return _Failure(result["problem"], result["reply_index"])
        return FunctionOutput(**result)

    def _start(self) -> Child:
        child = self._child = Child(f"{__package__}.function_host", self._functions)
        files = " and ".join(dict.fromkeys(function.file for function in self._functions))
        seconds = max(self._timeout, MIN_LOADING_SECONDS)
        try:
            loaded = child.result(self._progress, seconds)
        except BaseException as error:
            self._kill()
            if isinstance(error, TimeoutError):
                hint = f"Put what the file does as a script under __main__, or raise {flag('--reward-timeout')}."
                raise BadInput("bad_function", f"Loading {files} took more than {seconds:g} s.", hint) from None
            if isinstance(error, Failed):
                message = f"Loading {files} crashed. {error.message}"
                raise BadInput("bad_function", message, "Mend the file, and try again.") from None
            raise
        self.digests = loaded["digests"]
        self._required = loaded["required"]
        return child

    def _kill(self) -> None:
        """End the process at once, together with any that a function has started."""
        assert self._child is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.process.pid, signal.SIGKILL)
        self._child.stop(grace_seconds=0)
        self._child = None

    def _error(self, function: FunctionName, failure: _Failure, replies: Sequence[GeneratedReply]) -> Failed:
        first_row = replies[0].prompt.row
        other_places = dict.fromkeys(reply.prompt.row.place for reply in replies if reply.prompt.row is not first_row)
        rows = f"{first_row.where} together with {list_names(other_places)}" if other_places else first_row.where
        message = f"For {rows}, the function {function.without_folder} {failure.clause}."
        if failure.has_timed_out:
            return Failed("function_failed", message, f"Mend the function, or raise {flag('--reward-timeout')}.")
        form = "a list of messages" if first_row.has_turns else "a string"
        hint = f"Mend the function. Like this row's prompt, each of its completions is {form}."
        return Failed("function_failed", message, hint)


def _prompt_argument(prompt: Prompt) -> str | list[Message]:
    """Return a prompt in the form that the data gives it in: as its messages, or as a string."""
    if not prompt.row.has_turns:
        return prompt.text
    chat = prompt.row.chats[0]
    return chat.messages[:-1] if chat.ends_with_reply else chat.messages


def _completion_argument(reply: GeneratedReply) -> str | list[Message]:
    """Return a reply in the same form as its prompt."""
    if not reply.prompt.row.has_turns:
        return reply.text
    if not reply.parsed.calls:
        return [{"role": "assistant", "content": reply.text}]
    calls = [{"type": "function", "function": call._asdict()} for call in reply.parsed.calls]
    return [{"role": "assistant", "content": reply.parsed.text, "tool_calls": calls}]
