"""Gives an agent a next step for each error: a tool to call, or word that only the user can help."""

import re
from collections.abc import Collection
from typing import Any

from mlkit_core.errors import Misconfigured, MlkitError
from mlkit_core.text import shortened

from .catalog import tools_named_in

MAX_MESSAGE_CHARACTERS = 2000
_FLAGS_THAT_NO_TOOL_HAS = ("--no-worker", "--trust-remote-code")
"""If a hint advises one of these, no change to the call's arguments can help."""
_CHANGES_THE_ENVIRONMENT = re.compile(
    r"\b(CLEARML|HF|MLKIT|LLAMA_CPP|REQUESTS)_|_KEY\b|pip install|[Uu]pgrade |variable"
)
"""A running server sees neither a new environment variable nor another version of a package."""
_TOOL_FOR_ERROR_CODE = {
    "does_not_fit": "optimize_lora_backpropagation",
    "out_of_memory": "optimize_lora_backpropagation",
    "adapter_not_found": "list_session_models",
    "run_unfinished": "wait_for_task",
}


def error_document(error: MlkitError, tool: str, offered: Collection[str]) -> dict[str, Any]:
    """Return the JSON document for an error that a call of `tool` raised."""
    document = error.document()
    document["message"] = shortened(error.message, MAX_MESSAGE_CHARACTERS)
    document["hint"] = shortened(_hint_for_agent(error, tool, offered), MAX_MESSAGE_CHARACTERS)
    return {"error": document}


def _hint_for_agent(error: MlkitError, tool: str, offered: Collection[str]) -> str:
    """Return a hint that the agent can follow on this server, and that names a tool."""
    for flag in _FLAGS_THAT_NO_TOOL_HAS:
        if flag in error.hint:
            return f"Only a command can get past this, with {flag}. Tell the user; {tool} will fail again."

    if isinstance(error, Misconfigured):
        return _hint_to_tell_user(error, tool)

    hint = error.hint
    if hint.startswith("Tell the user"):  # The hint was written for an agent, and no other call would get past it.
        return f"{hint} Until then {tool} will fail."
    named_tools = tools_named_in(hint)
    if not named_tools.issubset(offered):
        hint = "The tool that would help is not offered here. Tell the user, or correct the arguments."
    elif named_tools:
        return hint

    helpful_tool = _TOOL_FOR_ERROR_CODE.get(error.code)
    if helpful_tool in offered:
        return f"{hint} Call {helpful_tool} first."
    if _CHANGES_THE_ENVIRONMENT.search(hint):
        return f"{hint} Only the user can change the server's environment, and must then restart it. Then call {tool}."
    return f"{hint} Then call {tool} again."


def _hint_to_tell_user(error: MlkitError, tool: str) -> str:
    if _CHANGES_THE_ENVIRONMENT.search(f"{error.message} {error.hint}"):
        return f"Tell the user: {error.hint} The server must be restarted after that; until then {tool} will fail."
    return f"Tell the user: {error.hint} Until that is done, {tool} will fail."
