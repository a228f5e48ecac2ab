"""Runs a file of users' reward functions in a child process, which `function_file.py` starts and sends the calls to.

A function that hangs or crashes there cannot take the run with it. Whatever it prints goes to standard error.
"""

import asyncio
import base64
import hashlib
import inspect
import math
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from mlkit_core.errors import BadInput
from mlkit_core.process import Channel
from mlkit_core.text import shortened

UserFunction = Callable[..., Any]


class _Problem(Exception):
    """The user's code has failed. The message is a clause that follows the function's name."""

    def __init__(self, clause: str, reply_index: int | None = None) -> None:
        super().__init__(clause)
        self.reply_index = reply_index


def main(argument: dict[str, Any], channel: Channel) -> None:
    """Load the functions, say what they need, and then answer one call after another."""
    path = Path(argument["file"])
    _behave_as_script(path)
    source = path.read_bytes()
    module = _run_file(path, source)
    functions = {name: _find_function(module, name) for name in argument["names"]}
    required = {name: _required_arguments(function) for name, function in functions.items()}
    channel.send(result={"digest": hashlib.sha256(source).hexdigest(), "required": required})
    # One event loop serves all the calls, because an async client stays bound to the loop that it was first used in.
    with asyncio.Runner() as event_loop:
        while request := channel.requests.get():
            name, arguments = pickle.loads(base64.b64decode(request))
            try:
                channel.send(result=_call(functions[name], path, arguments, event_loop))
            except _Problem as problem:
                channel.send(result={"problem": str(problem), "reply_index": problem.reply_index})


def _behave_as_script(path: Path) -> None:
    """Give this process what the file would find in a script of its own."""
    # Standard input carries the calls, so neither a function nor a program that it starts may read it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A forked process inherits the handlers, and `terminate` could then not end it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.parent))
    sys.path.append(str(Path.cwd()))


def _run_file(path: Path, source: bytes) -> ModuleType:
    """Run a file as a module, under its own name if that can be a module's."""
    is_free = path.stem.isidentifier() and path.stem not in {*sys.modules, *sys.stdlib_module_names}
    module = ModuleType(path.stem if is_free else "mlkit_user_functions")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        with _describing_errors(path):
            exec(compile(source, path, "exec"), vars(module))
    except _Problem as problem:
        hint = "Mend the file, which must be Python code saved as UTF-8."
        raise BadInput("bad_function", f"Loading {path} {problem}.", hint) from None
    return module


def _find_function(module: ModuleType, name: str) -> UserFunction:
    function: UserFunction | None = getattr(module, name, None)
    if callable(function):
        return function
    own_functions = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    hint = f"Choose from {', '.join(own_functions)}." if own_functions else "Define it at the top level of the file."
    raise BadInput("bad_function", f"{module.__file__} has no function {name}.", hint)


def _required_arguments(function: UserFunction) -> list[str]:
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _call(function: UserFunction, path: Path, arguments: dict[str, Any], event_loop: asyncio.Runner) -> dict[str, Any]:
    """Call a function, and return its values together with what it has logged."""
    reply_count = len(arguments["completions"])
    metrics: dict[str, list[float]] = {}
    extras: dict[str, list[str]] = {}

    def log_metric(name: str, value: float) -> None:
        metrics.setdefault(str(name), []).append(float(value))

    def log_extra(column: str, values: list[Any]) -> None:
        extras[str(column)] = [str(value) for value in values]

    arguments = arguments | {"log_metric": log_metric, "log_extra": log_extra}
    with _describing_errors(path):
        returned = function(**_accepted_by(function, arguments))
        if inspect.isawaitable(returned):
            returned = event_loop.run(_awaited(returned))
    return {"values": _as_values(returned, reply_count), "metrics": metrics, "extras": extras}


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _accepted_by(function: UserFunction, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that the function takes, so that it needs no `**kwargs` for the others."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _as_values(returned: Any, reply_count: int) -> list[float | None]:
    """Return a finite number or None for each reply, or raise if the function has returned anything else."""
    if hasattr(returned, "tolist"):  # This is an array or a tensor.
        returned = returned.tolist()
    if not isinstance(returned, list | tuple):
        raise _Problem(f"returned {shortened(repr(returned), 60)}, and not a list with a value for each reply")
    if len(returned) != reply_count:
        raise _Problem(f"returned a list of {len(returned):,} for {reply_count:,} replies")
    return [_as_value(value, index) for index, value in enumerate(returned)]


def _as_value(value: Any, reply_index: int) -> float | None:
    if value is None:
        return None
    try:
        is_finite = math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        is_finite = False
    if not is_finite:
        raise _Problem(f"returned {shortened(repr(value), 60)}, which is neither a finite number nor None", reply_index)
    return float(value)


@contextmanager
def _describing_errors(path: Path) -> Iterator[None]:
    """Turn any error of the user's code into a `_Problem` that names the last line of the file that it came through."""
    try:
        yield
    except (Exception, SystemExit) as error:  # noqa: BLE001 - A user's code may raise anything.
        own_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f" at line {own_frames[-1].lineno}" if own_frames else ""
        reason = shortened(" ".join(str(error).split()), 300)
        raise _Problem(f"raised {type(error).__name__}{line} ({reason})") from None
