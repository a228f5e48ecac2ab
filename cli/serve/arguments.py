"""Turns the arguments of a tool call into a validated request."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from mlkit_core.errors import BadInput
from mlkit_core.operation import Operation, Request

from .call_operations import CALL_ID
from .catalog import BACKGROUND, arguments_of
from .functions import require_only_served_functions, with_function_files
from .operations import ServeRequest

_SYNONYMS = (("lora_rank", "rank"), ("project_name", "project"), ("tags", "tag"), ("metrics", "metric"))
"""Some tools were released with one name of a pair and some with the other, so each tool takes either."""


def parse_arguments(
    operation: Operation[Any, Any], arguments: dict[str, Any], options: ServeRequest, functions: Mapping[str, str]
) -> Request:
    """Return the request for a call, with the tool's defaults and the server's own settings filled in."""
    known = arguments_of(operation, options.toolsets)
    given = {name: value for name, value in arguments.items() if value is not None}
    for first, second in _SYNONYMS:
        if first in known:
            _rename_argument(given, second, first)
        if second in known:
            _rename_argument(given, first, second)
    _refuse_unknown(operation, given, known)
    if not isinstance(given.pop(BACKGROUND, False), bool):
        raise BadInput("invalid_argument", f"{BACKGROUND} must be true or false.", "Correct it.")
    if options.read_only and "output" in given:
        raise BadInput("read_only", "output writes a file, and this server is read-only.", "Leave it out.")
    if re.fullmatch(CALL_ID, str(given.get("task_id"))):
        raise BadInput("invalid_argument", "task_id is the id of a call.", "Give it to wait_for_call as call_id.")
    if "call_id" in given and not re.fullmatch(CALL_ID, str(given["call_id"])):
        raise BadInput("invalid_argument", "call_id is not the id of a call.", "For a run, use wait_for_task.")
    given = with_function_files(operation, given, functions)

    # Only the operator decides these, so they are not among a tool's arguments.
    fields = operation.request.model_fields
    if "queue" in fields and "clearml_queue" not in given:
        given["queue"] = options.max_runs
    if "may_change_clearml" in fields:
        given["may_change_clearml"] = "manage" in options.toolsets
    if "store" in fields:
        given["store"] = not options.read_only
    request: Request = operation.request.parse({**operation.tool_defaults, **given}, label=str)
    require_only_served_functions(operation, request, functions)
    return request


def _rename_argument(given: dict[str, Any], synonym: str, name: str) -> None:
    """Move a value that was given under a synonym to the tool's own name. Refuse two values that differ."""
    if synonym not in given:
        return
    value = given.pop(synonym)
    if name not in given:
        given[name] = value
    elif given[name] != value:
        raise BadInput("invalid_argument", f"{name} and {synonym} are the same argument.", "Give one of them.")


def _refuse_unknown(operation: Operation[Any, Any], given: dict[str, Any], known: list[str]) -> None:
    unknown = [name for name in given if name not in known]
    if not unknown:
        return
    if toolset := operation.request.flag_of(unknown[0]).toolset:
        hint = f"Tell the user that the server must be restarted with the toolset {toolset}."
    elif unknown[0] == BACKGROUND:
        hint = "Leave it out. This tool does not need it."
    elif similar := difflib.get_close_matches(unknown[0], known, n=1):
        hint = f"Did you mean {similar[0]}?"
    else:
        hint = f"Choose from {', '.join(known)}."
    raise BadInput("unknown_argument", f"{operation.tool} has no argument {', '.join(unknown)}.", hint)
