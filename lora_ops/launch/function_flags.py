"""Makes sure that a user's reward file runs only if the --reward flag of this very command names it.

A tool's argument, a settings file, a plan, a checkpoint and a ClearML task's parameters can all name rewards. Any of
them may come from someone else, so none of them can name code.
"""

import shlex
from collections.abc import Sequence

from lora_ops.evaluation.function_names import functions_in, short_name, without_folder
from mlkit_core.errors import BadInput
from mlkit_core.spelling import by_front_end, current_tool_names, flag


def reward_flags(rewards: Sequence[str]) -> list[str]:
    """Return the flags that a command must repeat for these rewards. Metrics alone need none."""
    if not functions_in(rewards):
        return []
    return [f"--reward {shlex.quote(reward)}" for reward in rewards]


def refuse_functions_from_tools(rewards: Sequence[str]) -> None:
    """Raise if this is a tool's call, and its arguments name a function."""
    if current_tool_names() is not None:
        require_no_functions(rewards, "A tool's argument")


def require_no_functions(rewards: Sequence[str], source: str) -> None:
    """Raise if rewards that come from `source`, such as "The checkpoint", name a function."""
    functions = functions_in(rewards)
    if not functions:
        return
    flags = " ".join(reward_flags(rewards))
    hint = by_front_end(
        command_line=f"If you trust that file, add: {flags}",
        tool=f"Only the user can run that, with the command mlkit optimize train and {flags}. Or use a metric.",
    )
    message = f"{source} names the function {functions[0]}, but only the command line's --reward can make mlkit run it."
    raise BadInput("function_needs_flag", message, hint)


def require_same_rewards(given: Sequence[str], at_start: Sequence[str]) -> None:
    """Raise unless a resumed run has the rewards that it began with. Their files may have been mended or moved."""
    if list(map(short_name, given)) != list(map(short_name, at_start)):
        message = f"The run began with the rewards {', '.join(at_start) or 'none'}, and cannot resume with others."
        wanted = " ".join(reward_flags(at_start)) or f"no {flag('--reward')}"
        raise BadInput("settings_changed", message, f"Resume it with {wanted}.")


def with_files_of_flags(rewards: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Return a ClearML task's rewards, with each function taken from the file that the job's own flags name."""
    by_name = {without_folder(reward): reward for reward in flags}
    for function in functions_in(rewards):
        if function.without_folder not in by_name:
            message = f"Args/reward names {function.without_folder}, which the task's script does not pass as --reward."
            hint = f"Create a new task with that reward and {flag('--clearml-queue')}, which sends the file along."
            raise BadInput("function_needs_flag", message, hint)
    return [by_name.get(without_folder(reward), reward) for reward in rewards]
