"""Runs `session chat`, which is a loop of `session generate`."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from mlkit_core.errors import MlkitError
from mlkit_core.operation import Request
from mlkit_core.progress import Progress
from mlkit_core.store.conversations import turns_of
from session_ops.commands.conversations import clear
from session_ops.commands.operations import OPERATIONS
from session_ops.commands.requests import GenerateRequest

from .commands import OperationCommand
from .errors import report_error
from .output import echo
from .printing import OutputOptions, run_and_print
from .progress import terminal_progress

GENERATE = next(each for each in OPERATIONS if each.command == "session generate")

RETRY_TEMPERATURE = 0.7
"""A chat that decodes greedily would only repeat its reply, so /retry samples at this temperature."""

HELP = """/image FILE   Send an image with your next message.
/tool RESULT  Answer the model's tool call; once for each call.
/retry        Replace the last reply by a new sample.
/clear        Delete the turns so far. The system prompt stays.
/help         Show this.
/exit         Leave, as Ctrl-D does. Ctrl-C only stops a reply.
//TEXT        Send /TEXT to the model."""


class ChatCommand(OperationCommand):
    """Opens or continues a conversation, and then takes a turn for each line of standard input."""

    def answer(self, request: Request, options: OutputOptions, flag_warnings: Sequence[str] = ()) -> int:
        with terminal_progress(options.quiet) as progress:
            session = self.operation.run(request, progress)
            partner = session.adapter or session.model
            progress.note(f"Talking to {partner}. Ctrl-D leaves, and /help lists the commands.")
        settings = request.model_dump(include=set(GenerateRequest.model_fields))
        settings["session_id"] = session.session_id
        try:
            for turn in _read_turns(session.session_id):
                _take_turn(_arguments_for(turn, settings), options)
        finally:
            if not options.quiet:
                echo(f"To go on: mlkit session chat {session.session_id[:8]}", err=True)
        return 0


def _arguments_for(turn: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return a turn's arguments with the chat's settings. A retry must be able to give another reply."""
    arguments = settings | turn
    if turn.get("retry"):
        arguments["temperature"] = settings["temperature"] or RETRY_TEMPERATURE
        arguments["seed"] = None
    return arguments


def _take_turn(arguments: dict[str, Any], options: OutputOptions) -> None:
    """Generate and print one reply. At a terminal, a turn that fails or is stopped does not end the chat."""
    try:
        request = GenerateRequest.parse(arguments, label=lambda field: f"The {field}")
        run_and_print(GENERATE, request, options)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        echo("Stopped. That turn is not kept.", err=True)
    except MlkitError as error:
        conversation_has_ended = error.code.startswith("session_")
        if conversation_has_ended or not sys.stdin.isatty():
            raise
        report_error(error, options.as_json, debug=False)
        if arguments.get("image"):
            echo("To send that turn's images, name them again with /image.", err=True)


def _read_turns(session_id: str) -> Iterator[dict[str, Any]]:
    """Yield the arguments of each turn that the user types: a prompt, all the tool calls' results, or a retry."""
    tool_results: list[str] = []
    images: list[str] = []
    for line in _read_lines():
        if line.startswith("/image "):
            images += _named_image(line.removeprefix("/image "))
        elif line.startswith("/tool "):
            tool_results.append(line.removeprefix("/tool "))
            if len(tool_results) >= _open_tool_calls(session_id):
                yield {"tool_result": tool_results}
                tool_results = []
        elif line == "/retry":
            tool_results = []
            yield {"retry": True}
        elif line == "/clear":
            clear(session_id, Progress())
            tool_results = []
            images = []
            echo("The conversation begins again.", err=True)
        elif re.fullmatch(r"/(\w+|\?)", line):  # /help and any unknown command show the help.
            echo(HELP, err=True)
        else:
            if tool_results:
                echo("Not every call had its result, so none was sent.", err=True)
                tool_results = []
            yield {"prompt": line[1:] if line.startswith("//") else line, "image": images}
            images = []


def _named_image(typed: str) -> list[str]:
    """Return the file that /image names. At a terminal, say at once if there is no such file, and return none."""
    path = typed.strip(" '\"").replace("\\ ", " ")  # A terminal quotes a file that is dropped on it.
    if sys.stdin.isatty() and not Path(path).expanduser().is_file():
        echo(f"There is no file {path}.", err=True)
        return []
    return [path]


def _open_tool_calls(session_id: str) -> int:
    """Return how many tool calls the model made in its last reply."""
    turns = turns_of(session_id)
    if not turns:
        return 0
    return len(turns[-1].result.get("tool_calls", ()))


def _read_lines() -> Iterator[str]:
    """Yield each line of input that is not blank, until the input ends or the user types /exit."""
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    with suppress(ImportError):
        import readline  # noqa: F401 - Importing this gives input() editing and history.
    while True:
        try:
            line = input("> " if at_terminal else "").strip()
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            click.echo()
            continue
        except EOFError:
            click.echo(nl=at_terminal)
            return
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line
