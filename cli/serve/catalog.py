"""Lists the operations that are tools, their toolsets and their arguments."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

from clearml_ops.commands.operations import OPERATIONS as QUERIES
from lora_ops.commands.operations import OPERATIONS as OPTIMIZING
from mlkit_core.operation import Operation
from mlkit_core.spelling import ToolNames, negated_flag
from session_ops.commands.operations import OPERATIONS as SESSIONS

from ..clone import OPERATIONS as CLONING
from .call_operations import OPERATIONS as CALLS

# A tool that only reads comes first, because some test suites call the first tool.
_OPERATIONS = (*QUERIES, *CLONING, *OPTIMIZING, *CALLS, *SESSIONS)
TOOLS: dict[str, Operation[Any, Any]] = {each.tool: each for each in _OPERATIONS if each.tool}
BACKGROUND = "background"
"""The server reads this argument itself, so no request has it."""
_BORROWED_TOOLS = {
    "optimize": ("list_tasks", "get_task_info", "get_task_logs", "wait_for_task"),
    "tasks": ("wait_for_call", "cancel_call"),
    "models": ("wait_for_call", "cancel_call"),
    "manage": ("list_tasks", "get_task_info", "wait_for_task", "list_queues", "list_models"),
}
"""These toolsets also offer some tools of others, so that each is usable alone."""


def toolset_of(operation: Operation[Any, Any]) -> str:
    """Return the toolset that an operation's tool belongs to."""
    if operation.toolset:
        return operation.toolset
    if operation.command is None:
        return "tasks"  # The other tools without a command are about tasks.
    noun, _, _ = operation.command.partition(" ")
    return noun


def tools_in(toolsets: Collection[str]) -> list[str]:
    """Return the names of the tools that these toolsets offer, with those that they borrow from others."""
    borrowed = {name for toolset in toolsets for name in _BORROWED_TOOLS.get(toolset, ())}
    return [name for name, operation in TOOLS.items() if toolset_of(operation) in toolsets or name in borrowed]


def tools_named_in(text: str) -> set[str]:
    """Return the tools whose names appear in a text as whole words."""
    return TOOLS.keys() & re.findall(r"\w+", text)


def arguments_of(operation: Operation[Any, Any], toolsets: Collection[str] | None = None) -> list[str]:
    """Return the arguments that a tool takes on a server with these toolsets, by default all of them."""
    arguments = []
    for name in operation.request.model_fields:
        declared = operation.request.flag_of(name)
        has_its_toolset = toolsets is None or declared.toolset is None or declared.toolset in toolsets
        if declared.for_tools and has_its_toolset:
            arguments.append(name)
    return [*arguments, BACKGROUND] if operation.may_be_long else arguments


@cache
def tool_names_for(tool: str) -> ToolNames:
    """Return the names that a tool's help and messages use for flags and commands.

    A few flags have different arguments in different tools, as --rank does. The tool's own argument wins.
    """
    arguments = {}
    for operation in [*TOOLS.values(), TOOLS[tool]]:
        for name in arguments_of(operation):
            declared = operation.request.flag_of(name)
            arguments[str(declared.name)] = name
            if declared.negatable:
                arguments[negated_flag(str(declared.name))] = f"{name}=false"
    tools = {operation.command: name for name, operation in TOOLS.items() if operation.command}
    return ToolNames(arguments, tools)
