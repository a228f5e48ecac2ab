"""A click command for each declared operation."""

import importlib
import os
import sys
from typing import Any

import click
from click.core import ParameterSource

from mlkit_core.operation import Operation

from .options import parameters_of
from .output import echo
from .progress import terminal_progress
from .views import render


class OperationCommand(click.Command):
    def __init__(self, operation: Operation[Any, Any]) -> None:
        super().__init__(
            operation.command.split()[-1],
            params=list(parameters_of(operation)),
            help=operation.description,
            short_help=operation.description.split(". ")[0] + ".",
        )
        self.operation = operation
        self.examples = [f"mlkit {operation.command} {example}" for example in operation.examples]

    def invoke(self, ctx: click.Context) -> None:
        operation = self.operation
        given = {
            name: value
            for name, value in ctx.params.items()
            if name in operation.request.model_fields and ctx.get_parameter_source(name) is not ParameterSource.DEFAULT
        }
        request = operation.request.parse(given)
        if ctx.obj and not operation.needs_torch:
            _hide_torch()
        with terminal_progress(ctx.params["quiet"]) as progress:
            result = operation.run(request, progress)
        echo(result.model_dump_json(indent=2, ensure_ascii=True) if ctx.params["as_json"] else render(result))

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {example}\n" for example in self.examples))


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def build_group(noun: str, module: str, summary: str) -> click.Group:
    operations = importlib.import_module(module).OPERATIONS
    commands = [OperationCommand(operation) for operation in operations if operation.command.split()[0] == noun]
    return _OrderedGroup(noun, commands, help=summary)


def _hide_torch() -> None:
    """transformers imports torch whenever it can, which would cost a tokenizer several seconds."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
