"""Text that an agent may read names flags and commands through `mlkit_core.spelling`, and only ones that exist."""

import ast
import re
from functools import cache
from pathlib import Path

import click
import pytest

from mlkit_cli.main import COMMANDS, HELP_FLAGS, NOUNS
from mlkit_core.spelling import PLACEHOLDER
from tests.released.surface import commands

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("session_ops", "lora_ops", "clearml_ops", "mlkit_core")
WRITES_COMMAND_LINES = {
    "clearml_ops/sources/datasets.py",
    "clearml_ops/sources/queues.py",
    "clearml_ops/tracking/facts.py",
    "clearml_ops/tracking/script.py",
    "lora_ops/commands/export.py",
    "lora_ops/commands/operations.py",
    "lora_ops/export/gguf.py",
    "lora_ops/export/model_card.py",
    "lora_ops/export/modelfile.py",
    "lora_ops/export/vocabulary.py",
    "lora_ops/launch/remote.py",
    "lora_ops/launch/settings_files.py",
    "lora_ops/launch/worker_inputs.py",
    "lora_ops/memory/target.py",
    "mlkit_core/spelling.py",
}
"""These files hold real command lines: for another program, as an example, or in a file that mlkit writes."""
COMMAND_LINE_KEYWORDS = ("examples", "command_help", "command_line")
"""The values of these keyword arguments are shown only by the command line."""

PLAIN_FLAG = re.compile(r"(?<![\w<!-])--[a-z][a-z0-9-]*")
PLAIN_COMMAND = re.compile(rf"\bmlkit (?:(?:{'|'.join(NOUNS)}) [a-z]+|{'|'.join(COMMANDS)})\b")


@cache
def modules():
    """Return the syntax tree of each source file below the command line, by its path in the repository."""
    paths = [path for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))]
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in paths}


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def is_call_of(node, *names):
    """Return whether a node calls one of the functions, as `name(...)` or as `module.name(...)`."""
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names


def message_texts(node):
    """Yield the string constants below a node that may reach an agent.

    Docstrings are left out. Those that are help are checked in the tools' schemas.
    """
    is_docstring = isinstance(node, ast.Expr) and is_text(node.value)
    is_for_command_line = isinstance(node, ast.keyword) and node.arg in COMMAND_LINE_KEYWORDS
    if is_docstring or is_for_command_line or is_call_of(node, "flag", "command", "Flag"):
        return
    if is_text(node):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from message_texts(child)


def spelled_names(tree):
    """Yield the line, the kind ("flag" or "command") and the name in each spelling call and each placeholder."""
    for node in ast.walk(tree):
        for kind in ("flag", "command"):
            if is_call_of(node, kind) and node.args and is_text(node.args[0]):
                yield node.lineno, kind, node.args[0].value
        if is_text(node):
            for placeholder in PLACEHOLDER.finditer(node.value):
                kind = "flag" if placeholder["flag"] else "command"
                yield node.lineno, kind, placeholder[kind]


def existing_names():
    """Return the names of all of mlkit's flags and commands, by kind."""
    names = {"flag": set(HELP_FLAGS), "command": set()}
    for _, command in commands():
        names["command"].add(command.operation.command)
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                names["flag"].update(parameter.opts, parameter.secondary_opts)
    return names


def plain_names_in(tree):
    """Yield the line and the words of each flag or command that is written as plain text."""
    for text in message_texts(tree):
        words = PLACEHOLDER.sub("", text.value)
        for name in PLAIN_FLAG.findall(words) + PLAIN_COMMAND.findall(words):
            yield text.lineno, name


def test_no_message_holds_a_flag_or_a_command_as_plain_text():
    found = []
    for path, tree in modules().items():
        if path not in WRITES_COMMAND_LINES:
            found += [f"{path}:{line}: {name}" for line, name in plain_names_in(tree)]
    assert not found, "Use flag() or command() for:\n" + "\n".join(found)


def test_each_exempt_file_still_writes_a_command_line():
    for path in WRITES_COMMAND_LINES:
        assert list(plain_names_in(modules()[path])), path


def test_each_spelled_flag_and_command_exists():
    existing = existing_names()
    unknown = []
    for path, tree in modules().items():
        if path == "mlkit_core/spelling.py":  # Its docstrings show the form of a placeholder.
            continue
        unknown += [f"{path}:{line}: {name}" for line, kind, name in spelled_names(tree) if name not in existing[kind]]
    assert unknown == []


def test_the_scan_tells_plain_text_from_spelled_text():
    source = """
hint = f"Pass --shard or {flag('--nproc', 2)}, or run mlkit tasks list."
Operation(description="Use {--plan} after {optimize plan}.", examples=("--json",))
"""
    tree = ast.parse(source)
    assert [name for _, name in plain_names_in(tree)] == ["--shard", "mlkit tasks list"]
    assert {name for _, _, name in spelled_names(tree)} == {"--nproc", "--plan", "optimize plan"}
