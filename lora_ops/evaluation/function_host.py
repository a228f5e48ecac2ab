"""Runs users' reward functions in a child process, which `user_functions.py` starts and sends the calls to.

A function that hangs or crashes there cannot take the run with it. Whatever it prints goes to standard error.
"""

import asyncio
import base64
import hashlib
import inspect
import math
import os
import pickle
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from lora_ops.evaluation.function_names import FunctionName
from mlkit_core.errors import BadInput
from mlkit_core.process import Channel
from mlkit_core.text import shortened

UserFunction = Callable[..., Any]


class _Problem(Exception):
    """The user's code has failed. The message is a clause that follows the function's name."""

    def __init__(self, clause: str, reply_index: int | None = None) -> None:
        super().__init__(clause)
        self.reply_index = reply_index


def main(names: list[list[str]], channel: Channel) -> None:
    """Load the functions, say what they need, and then answer one call after another."""
    # Standard input carries the calls, so neither a function nor a program that it starts may read it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    function_names = [FunctionName(*name) for name in names]
    sources = {name.file: Path(name.file).read_bytes() for name in function_names}
    modules = {file: _run_file(Path(file), source) for file, source in sources.items()}
    functions = {name.name: _find_function(modules[name.file], name) for name in function_names}
    channel.send(
        result={
            "digests": {file: hashlib.sha256(source).hexdigest() for file, source in sources.items()},
            "required": {name: _required_arguments(function) for name, function in functions.items()},
        }
    )
    # One event loop serves all the calls, because an async client stays bound to the loop that it was first used in.
    with asyncio.Runner() as event_loop:
        while True:
            name, arguments = pickle.loads(base64.b64decode(channel.requests.get()))
            try:
                channel.send(result=_call(functions[name.name], name, arguments, event_loop))
            except _Problem as problem:
                channel.send(result={"problem": str(problem), "reply_index": problem.reply_index})


def _run_file(path: Path, source: bytes) -> ModuleType:
    """Run a file as a module. Like a script, it can import the modules beside it."""
    is_taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    module = ModuleType(f"{path.stem}_{len(sys.modules)}" if is_taken else path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    try:
        with _describing_errors(str(path)):
            exec(compile(source, path, "exec"), vars(module))
    except _Problem as problem:
        raise BadInput("bad_function", f"Loading {path} {problem}.", "Mend the file, and try again.") from None
    return module


def _find_function(module: ModuleType, name: FunctionName) -> UserFunction:
    function: UserFunction | None = getattr(module, name.name, None)
    if callable(function):
        return function
    own_functions = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    hint = f"Choose from {', '.join(own_functions)}." if own_functions else "Define it at the top level of the file."
    raise BadInput("bad_function", f"{name.file} has no function {name.name}.", hint)


def _required_arguments(function: UserFunction) -> list[str]:
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _call(
    function: UserFunction, name: FunctionName, arguments: dict[str, Any], event_loop: asyncio.Runner
) -> dict[str, Any]:
    """Call a function, and return its values together with what it has logged."""
    reply_count = len(arguments["completions"])
    metrics: dict[str, list[float]] = {}
    extras: dict[str, list[str]] = {}

    def log_metric(name: str, value: float) -> None:
        metrics.setdefault(str(name), []).append(float(value))

    def log_extra(column: str, values: list[Any]) -> None:
        extras[str(column)] = [str(value) for value in values]

    arguments = arguments | {"log_metric": log_metric, "log_extra": log_extra}
    with _describing_errors(name.file):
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
def _describing_errors(file: str) -> Iterator[None]:
    """Turn any error of the user's code into a `_Problem` that names the last line of `file` that it came through."""
    try:
        yield
    except (Exception, SystemExit) as error:  # noqa: BLE001 - A user's code may raise anything.
        own_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        line = f" at line {own_frames[-1].lineno}" if own_frames else ""
        reason = shortened(" ".join(str(error).split()), 300)
        raise _Problem(f"raised {type(error).__name__}{line} ({reason})") from None
