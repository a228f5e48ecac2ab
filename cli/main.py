"""Defines the `mlkit` command. Its own help needs only click, and a noun's operations are imported when it is used."""

import gc
import importlib
import sys

import click

from .without_torch import block_torch_import

# Each pair names the module of a package's operations, and the module that registers their views.
_LORA = ("lora_ops.commands.operations", ".views.optimize")
_CLEARML = ("clearml_ops.commands.operations", ".views.tasks")
_CLONE = ("mlkit_cli.clone", ".views.tasks")
_SESSION = ("session_ops.commands.operations", ".views.session")

# Each noun has a summary, and the packages whose operations it may hold.
NOUNS = {
    "optimize": ("Plan and run a LoRA fine-tune, in little memory.", [_LORA]),
    "tasks": ("Query and compare runs, in ClearML or on this machine.", [_CLEARML, _CLONE]),
    "models": ("Query, download and name models.", [_CLEARML, _SESSION]),
    "session": ("Talk to a model and its adapter.", [_SESSION]),
}
# Each command without a verb has a summary, and the module that declares its operation.
COMMANDS = {
    "serve": ("Offer these operations to agents, as MCP tools.", ".serve.operations"),
    "doctor": ("Check this installation, and say how to fix it.", ".doctor.operations"),
}
HELP_FLAGS = ["-h", "--help"]
CONTEXT = {"help_option_names": HELP_FLAGS, "max_content_width": 100}


class OwnProcess:
    """Stands for a process that runs one command and exits, and so may be tuned for that command.

    `main` passes one to the command as click's `ctx.obj`. A command that is run from other Python code gets None.
    """

    def __init__(self) -> None:
        self.needs_torch = False

    def prepare(self, needs_torch: bool) -> None:
        """Get ready for a request that has been parsed and is about to run."""
        self.needs_torch = needs_torch
        if not needs_torch:
            block_torch_import()


class Root(click.Group):
    """The top group of commands, which imports a noun or a command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*NOUNS, *COMMANDS]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(ctx):
            return None
        from .commands import OperationCommand
        from .nouns import Noun

        if name in NOUNS:
            summary, sources = NOUNS[name]
            return Noun(name, summary, sources)
        _, module = COMMANDS[name]
        (operation,) = importlib.import_module(module, __package__).OPERATIONS
        return OperationCommand(name, operation)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (summary, _) in (NOUNS | COMMANDS).items()])


@click.group("mlkit", cls=Root, context_settings=CONTEXT)
@click.version_option(package_name="mlkit-cli", message="mlkit %(version)s")
def root() -> None:
    """Fine-tune language models with LoRA in little memory, compare the runs, and talk to the result.

    Data goes to standard output, and progress and errors to standard error. Every command takes --json.
    """


def run(arguments: list[str], process: OwnProcess | None = None) -> int:
    """Run a command line and return its exit code."""
    try:
        return int(root.main(arguments, "mlkit", standalone_mode=False, obj=process) or 0)
    except click.exceptions.NoArgsIsHelpError as no_arguments:
        no_arguments.show()
        return no_arguments.exit_code
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - Every error is reported to the user.
        from .errors import report_error

        return report_error(error, as_json="--json" in arguments, debug="--debug" in arguments)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    # Collecting garbage among the imports, and again at exit, would take a quarter of a short command's time.
    gc.set_threshold(50_000)
    process = OwnProcess()
    exit_code = run(sys.argv[1:], process)
    # torch may have loaded Triton, which reports its objects as leaked unless they are collected at exit.
    if not process.needs_torch:
        gc.freeze()
    sys.exit(exit_code)
