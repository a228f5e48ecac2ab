"""Makes sure that a user's Python file runs only if a flag of this very command names it.

A settings file, a plan, a checkpoint and a ClearML task's parameters can all name rewards and metrics. Any of them may
come from someone else, so none of them can name code. The MCP server does the same for a tool's arguments.
"""

import json
import shlex
from collections.abc import Sequence

from lora_ops.evaluation.function_names import functions_in, short_name, without_folder
from lora_ops.launch.settings import TrainSettings
from mlkit_core.errors import BadInput
from mlkit_core.operation import flag_name
from mlkit_core.spelling import by_front_end, current_tool_names, flag

SCORE_SETTINGS = ("reward", "eval_metric")
"""These settings of a run can name functions."""


def scores_of(settings: TrainSettings) -> list[str]:
    """Return a run's rewards and its validation metrics."""
    return [*settings.reward, *settings.eval_metric]


def function_flags(settings: TrainSettings, with_folders: bool = True) -> list[str]:
    """Return the words of the flags that a command must repeat for a run's functions to be called."""
    words = []
    for setting in SCORE_SETTINGS:
        scores = getattr(settings, setting)
        words += _flag_words(setting, scores if with_folders else list(map(without_folder, scores)))
    return words


def spelled_function_flags(settings: TrainSettings) -> list[str]:
    """Return those flags as the reader would give them. An agent gives only the names that its server offers."""
    if current_tool_names() is None:
        return list(map(shlex.quote, function_flags(settings)))
    with_functions = [setting for setting in SCORE_SETTINGS if functions_in(getattr(settings, setting))]
    return [f"{setting}={json.dumps(list(map(short_name, getattr(settings, setting))))}" for setting in with_functions]


def _flag_words(setting: str, scores: Sequence[str]) -> list[str]:
    """Return the flag and the name of each score, or nothing if all are metrics, which need not be repeated."""
    if not functions_in(scores):
        return []
    return [word for score in scores for word in (flag_name(setting), score)]


def require_no_functions(setting: str, scores: Sequence[str], source: str) -> None:
    """Raise if scores that come from `source`, such as "The checkpoint", name a function."""
    functions = functions_in(scores)
    if not functions:
        return
    flags = shlex.join(_flag_words(setting, scores))
    names = json.dumps(list(map(short_name, scores)))
    hint = by_front_end(
        command_line=f"If you trust that file, add: {flags}",
        tool=f"Add {setting}={names}, if the input schema offers those. If not, tell the user.",
    )
    message = (
        f"{source} names the function {functions[0]}, but only the flag {flag_name(setting)} can make mlkit run it."
    )
    raise BadInput("function_needs_flag", message, hint)


def require_same_scores(setting: str, given: Sequence[str], at_start: Sequence[str]) -> None:
    """Raise unless a resumed run has the scores that it began with. Their files may have been mended or moved."""
    if list(map(short_name, given)) != list(map(short_name, at_start)):
        name = flag(flag_name(setting))
        message = f"The run began with {name} {', '.join(at_start) or 'unset'}, and cannot resume with another."
        wanted = shlex.join(_flag_words(setting, at_start)) or f"no {name}"
        raise BadInput("settings_changed", message, f"Resume it with {wanted}.")


def with_files_of_flags(setting: str, scores: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Return a ClearML task's scores, with each function taken from the file that the job's own flags name."""
    by_name = {without_folder(score): score for score in flags}
    for function in functions_in(scores):
        if function.without_folder not in by_name:
            message = (
                f"Args/{setting} names {function.without_folder}, which the task's script does not pass as a flag."
            )
            hint = f"Create a new task with that function and {flag('--clearml-queue')}, which sends the file along."
            raise BadInput("function_needs_flag", message, hint)
    return [by_name.get(without_folder(score), score) for score in scores]
