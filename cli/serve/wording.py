"""Errors in an agent's terms: tools and arguments, where a person is told of commands and flags."""

import re
from collections.abc import Collection
from typing import Any

from mlkit_core.errors import MlkitError
from mlkit_core.operation import Operation
from mlkit_core.text import shortened

from .tools import TOOLS, arguments_of

_COMMAND = re.compile(r"(?:mlkit )?(\b(?:optimize|tasks|models|session) [a-z]+)\b")
_HELP = "Run the command with --help to see what it accepts."
_NEXT_TOOL = {
    "does_not_fit": "optimize_lora_backpropagation",
    "out_of_memory": "optimize_lora_backpropagation",
    "adapter_not_found": "list_session_models",
    "run_unfinished": "wait_for_task",
}
LONGEST_MESSAGE = 2000


def error_document(error: MlkitError, operation: Operation[Any, Any], offered: Collection[str]) -> dict[str, Any]:
    hint = error.hint.replace(_HELP, "Check the arguments against the input schema.")
    hint = _translated(hint.replace("Run again with --debug for a traceback.", "The server's log has more."), operation)
    if flag := re.search(r"--(no-worker|trust-remote-code)", hint):
        hint = f"Only a command can get past this, with {flag[0]}. Tell the user; {operation.tool} will fail again."
    if not any(tool in hint for tool in offered):
        if (helper := _NEXT_TOOL.get(error.code)) in offered:
            hint += f" Call {helper} first."
        else:
            hint += f" Then call {operation.tool} again."
    texts = {"message": _translated(error.message, operation), "hint": hint}
    return {"error": error.document() | {key: shortened(text, LONGEST_MESSAGE) for key, text in texts.items()}}


def _translated(text: str, operation: Operation[Any, Any]) -> str:
    tools = {each.command: name for name, each in TOOLS.items()}
    named = [TOOLS[tools[command]] for command in _COMMAND.findall(text) if command in tools]
    arguments = {each.request.flag_of(name).name: name for each in (*named, operation) for name in arguments_of(each)}
    text = _COMMAND.sub(lambda match: tools.get(match[1], match[0]), text)
    return re.sub(r"--[a-z][a-z-]*", lambda match: arguments.get(match[0], match[0]), text)
