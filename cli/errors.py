"""The one place where a failure becomes a message and an exit code."""

import json
import shutil
import sys
import textwrap
import traceback
from contextlib import suppress

import click

from mlkit_core.errors import BadInput, MlkitError, explain
from mlkit_core.text import printable

from .output import echo


def report_error(raised: BaseException, as_json: bool, debug: bool) -> int:
    error = _explain(raised)
    with suppress(OSError):
        if debug:
            traceback.print_exception(raised)
        if as_json:
            echo(json.dumps({"error": error.document()}), err=True)
        else:
            label = "" if error.exit_code == 130 else click.style("Error: ", fg="red", bold=True)
            echo(f"{label}{_wrapped(printable(error.message))}\n{printable(error.hint)}", err=True)
    return error.exit_code


def _wrapped(message: str) -> str:
    """At words, on a terminal. A hint is left whole, since it may hold a command to copy."""
    if not sys.stderr.isatty():
        return message
    width = shutil.get_terminal_size().columns - len("Error: ")
    return textwrap.fill(message, width, break_long_words=False, break_on_hyphens=False)


def _explain(raised: BaseException) -> MlkitError:
    if isinstance(raised, click.UsageError):
        command = raised.ctx.command_path if raised.ctx else "mlkit"
        return BadInput("invalid_argument", raised.format_message(), f"See: {command} --help")
    return explain(KeyboardInterrupt() if isinstance(raised, click.Abort) else raised)
