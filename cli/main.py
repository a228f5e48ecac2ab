"""The `mlkit` command. Its own help needs click alone; a noun's operations are imported when it is used."""

import gc
import importlib
import sys

import click

# A package's operations, and the module of their views.
_LORA = ("lora_ops.commands.operations", ".views.optimize")
_CLEARML = ("clearml_ops.commands.operations", ".views.tasks")
_SESSION = ("session_ops.commands.operations", ".views.session")

NOUNS = {
    "optimize": ("Plan and run a LoRA fine-tune, in little memory.", [_LORA]),
    "tasks": ("Query and compare runs, in ClearML or on this machine.", [_CLEARML]),
    "models": ("Query, download and name models.", [_CLEARML, _SESSION]),
    "session": ("Talk to a model and its adapter.", [_SESSION]),
}
# Commands without a verb: the summary, and the module of the operation.
COMMANDS = {
    "serve": ("Offer these operations to agents, as MCP tools.", ".serve.operations"),
    "doctor": ("Check this installation, and say how to fix it.", ".doctor.operations"),
}
CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*NOUNS, *COMMANDS]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(ctx):
            return None
        from .commands import OperationCommand
        from .nouns import Noun

        if name in NOUNS:
            return Noun(name, *NOUNS[name])
        return OperationCommand(name, *importlib.import_module(COMMANDS[name][1], __package__).OPERATIONS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (summary, _) in (NOUNS | COMMANDS).items()])


@click.group("mlkit", cls=Root, context_settings=CONTEXT)
@click.version_option(package_name="mlkit-cli", message="mlkit %(version)s")
def root() -> None:
    """Fine-tune language models with LoRA in little memory, compare the runs, and talk to the result.

    Data goes to standard output, and progress and errors to standard error. Every command takes --json.
    """


def run(arguments: list[str], owns_process: bool = False) -> int:
    """Run a command line and return its exit code."""
    try:
        return int(root.main(arguments, "mlkit", standalone_mode=False, obj=owns_process) or 0)
    except click.exceptions.NoArgsIsHelpError as bare:
        bare.show()
        return bare.exit_code
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - the last stop
        from .errors import report_error

        return report_error(error, as_json="--json" in arguments, debug="--debug" in arguments)


def main() -> None:
    # Collecting garbage among the imports, and again at exit, would take a quarter of a short command's time.
    gc.set_threshold(50_000)
    code = run(sys.argv[1:], owns_process=True)
    if "triton" not in sys.modules:  # which would report all that it holds as leaked
        gc.freeze()
    sys.exit(code)
