"""Lets tools use, by their names, the reward and metric functions that the operator has given to `mlkit serve`.

Every call's arguments pass through `with_function_files`, so no argument can name any other code.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from lora_ops.choices import MetricName
from lora_ops.evaluation.function_names import checked_score, function_of, functions_in, locate_score, short_name
from mlkit_core.errors import BadInput
from mlkit_core.operation import Operation, Request

_SCORE_ARGUMENTS = ("reward", "eval_metric", "metrics")


def served_functions(given: Sequence[str]) -> dict[str, str]:
    """Return each FILE.py:FUNCTION with its file's absolute path, under the function's name."""
    functions: dict[str, str] = {}
    for text in given:
        try:
            is_function = function_of(checked_score(text)) is not None
        except ValueError:
            is_function = False
        if not is_function:
            raise BadInput("invalid_argument", f"--function cannot be {text}.", "Give FILE.py:FUNCTION.")
        name = short_name(text)
        located = locate_score(text)
        if name in get_args(MetricName) or functions.setdefault(name, located) != located:
            raise BadInput("invalid_argument", f"Two scores would be called {name}.", "Rename the function.")
    return functions


def function_files(functions: Mapping[str, str]) -> list[Path]:
    return [Path(function.file) for function in functions_in(functions.values())]


def score_arguments(operation: Operation[Any, Any]) -> list[str]:
    """Return the tool's arguments that name rewards or metrics to compute."""
    runs_models = str(operation.command).startswith("optimize ")
    return [name for name in _SCORE_ARGUMENTS if runs_models and name in operation.request.model_fields]


def with_function_files(
    operation: Operation[Any, Any], arguments: dict[str, Any], functions: Mapping[str, str]
) -> dict[str, Any]:
    """Return the arguments with FILE.py:FUNCTION in place of each served function's name."""
    replaced = dict(arguments)
    for argument in arguments.keys() & score_arguments(operation):
        scores = arguments[argument]
        if isinstance(scores, str):
            scores = [score.strip() for score in scores.split(",")]
        if isinstance(scores, list):
            replaced[argument] = [functions.get(score, score) if isinstance(score, str) else score for score in scores]
    return replaced


def require_only_served_functions(
    operation: Operation[Any, Any], request: Request, functions: Mapping[str, str]
) -> None:
    """Raise if the request, as it was finally read, names a function that the operator did not give."""
    for argument in score_arguments(operation):
        for function in functions_in(getattr(request, argument)):
            if str(function) not in functions.values():
                message = f"A tool's argument names the function {function}, but an argument can never name code."
                hint = (
                    f"Tell the user that the server must be restarted with --function {function}. "
                    f"The argument is then {function.name} alone."
                )
                raise BadInput("function_needs_flag", message, hint)


def offering_functions(
    operation: Operation[Any, Any], entry: dict[str, Any], functions: Mapping[str, str]
) -> dict[str, Any]:
    """Return a tool's entry in the listing, with the functions' names among the choices of its scores."""
    properties = dict(entry["inputSchema"]["properties"])
    for argument in score_arguments(operation):
        items = properties[argument]["items"]
        properties[argument] = properties[argument] | {"items": items | {"enum": [*items["enum"], *functions]}}
    return entry | {"inputSchema": entry["inputSchema"] | {"properties": properties}}
