"""A click command for each declared operation."""

import importlib
import os
import sys
from typing import Any

import click
from click.core import ParameterSource

from mlkit_core.operation import Operation, Result, Silence

from .options import parameters_of
from .output import echo
from .progress import terminal_progress
from .views import render, render_csv


class OperationCommand(click.Command):
    def __init__(self, name: str, operation: Operation[Any, Any]) -> None:
        summary = operation.description.split(". ")[0] + "."
        super().__init__(name, params=list(parameters_of(operation)), help=operation.description, short_help=summary)
        self.operation = operation
        self.examples = [f"mlkit {operation.command} {example}" for example in operation.examples]

    def invoke(self, ctx: click.Context) -> int:
        operation = self.operation
        given = {
            name: value
            for name, value in ctx.params.items()
            if name in operation.request.model_fields and ctx.get_parameter_source(name) is not ParameterSource.DEFAULT
        }
        request = operation.request.parse(given)
        if ctx.obj and not operation.needs_torch(request):
            _hide_torch()
        with terminal_progress(ctx.params["quiet"]) as progress:

            def print_part(part: Result) -> None:
                progress.stop_requested |= not echo(_text(part, ctx.params, indent=None))

            progress.on_emit = print_part
            result: Result = operation.run(request, progress)
        if not given.get("follow") and (text := _text(result, ctx.params, indent=2)):
            echo(text)
        return result.exit_code()

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {example}\n" for example in self.examples))


class Noun(click.Group):
    """Builds a command only when it is asked for."""

    def __init__(self, name: str, module: str, views: str, summary: str) -> None:
        super().__init__(name, help=summary)
        importlib.import_module(views, __package__)
        declared = ((str(each.command).split(), each) for each in importlib.import_module(module).OPERATIONS)
        self._operations = {words[1]: operation for words, operation in declared if words[0] == name}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._operations)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return OperationCommand(name, self._operations[name]) if name in self._operations else None


def _text(result: Result, options: dict[str, Any], indent: int | None) -> str:
    if isinstance(result, Silence):
        return ""
    if options["as_json"]:
        return result.model_dump_json(indent=indent, ensure_ascii=True)
    return render_csv(result) if options.get("format") == "csv" else render(result)


def _hide_torch() -> None:
    """transformers imports torch whenever it can, which would cost a tokenizer several seconds."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
