"""Owns the process in which one file of a user's functions runs. `function_host.py` is that process's side."""

import base64
import os
import pickle
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mlkit_core.errors import BadInput, Failed
from mlkit_core.process import Child
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

MIN_LOADING_SECONDS = 120
EXIT_SECONDS = 3
"""At the end of a run, the process has this long to close its files."""


class FunctionOutput(NamedTuple):
    """Holds what one call has given."""

    values: list[float | None]
    metrics: dict[str, list[float]]
    """The function passed these to `log_metric`."""
    extras: dict[str, list[str]]
    """The function passed these to `log_extra`, with a value for each reply."""


class FunctionFailure(NamedTuple):
    """Says how one call has failed."""

    clause: str
    """This follows the function's name in a message."""
    reply_index: int | None = None
    has_timed_out: bool = False


class FunctionFile:
    """Loads a file in a new process, and loads it again after a call has hung or crashed."""

    def __init__(self, file: str, names: Sequence[str], timeout: float, progress: Progress) -> None:
        self._file = file
        self._names = names
        self._timeout = timeout
        self._progress = progress
        self._child, loaded = self._start()
        self.digest: str = loaded["digest"]
        """This is the SHA-256 of the file as it was loaded."""
        self.required_arguments: dict[str, list[str]] = loaded["required"]

    def call(self, name: str, arguments: dict[str, Any]) -> FunctionOutput | FunctionFailure:
        if self._child.process.returncode is not None:
            self._child, _ = self._start()
        # A column may hold values that JSON has no form for, such as dates.
        self._child.send(base64.b64encode(pickle.dumps((name, arguments))).decode())
        try:
            result = self._child.result(self._progress, self._timeout)
        except TimeoutError:
            _kill(self._child)
            return FunctionFailure(f"did not return within {self._timeout:g} s", has_timed_out=True)
        except Failed as death:
            _kill(self._child)
            return FunctionFailure(f"crashed ({death.message.rstrip('.').lower()})")
        if "problem" in result:
            return FunctionFailure(result["problem"], result["reply_index"])
        return FunctionOutput(**result)

    def close(self) -> None:
        """Ask the process to exit, and then end it and whatever it has left running."""
        if self._child.process.returncode is None:
            self._child.send(None)
            with suppress(subprocess.TimeoutExpired):
                self._child.process.wait(EXIT_SECONDS)
            _kill(self._child)

    def _start(self) -> tuple[Child, dict[str, Any]]:
        child = Child(f"{__package__}.function_host", {"file": self._file, "names": self._names})
        seconds = max(self._timeout, MIN_LOADING_SECONDS)
        try:
            return child, child.result(self._progress, seconds)
        except BaseException as error:
            _kill(child)
            if isinstance(error, TimeoutError):
                hint = f"Put what the file does as a script under __main__, or raise {flag('--function-timeout')}."
                raise BadInput("bad_function", f"Loading {self._file} took more than {seconds:g} s.", hint) from None
            if isinstance(error, Failed):
                message = f"Loading {self._file} crashed. {error.message}"
                raise BadInput("bad_function", message, "Mend the file, and try again.") from None
            raise


def _kill(child: Child) -> None:
    """End a process at once, together with any that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.process.pid, signal.SIGKILL)
    child.stop(grace_seconds=0)
