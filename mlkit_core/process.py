"""Starts mlkit's child processes, and defines the protocol that they speak.

The child runs `main(argument, channel)` of a named module. It first reads one line of JSON on standard input,
which holds the argument and the spelling for its messages. It then writes one JSON object a line: any number of `note`
and `advance`, then a `result` or an `error`. A child that serves several requests sends a `result` when it is ready,
and from then on one for each line that the parent sends it.
"""

import gc
import importlib
import json
import math
import os
import queue
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

from mlkit_core.errors import Failed, MlkitError, explain
from mlkit_core.progress import Level, Progress
from mlkit_core.spelling import current_tool_names, set_process_spelling

CODE = Path(__file__).parents[1]
"""This folder holds mlkit's packages."""
POLL_SECONDS = 0.1
GRACE_SECONDS = 5
"""A child that is asked to stop is killed after this long."""


class Channel(Progress):
    """The Progress of a child process, which sends each report to the parent."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        super().__init__()
        self._write = write
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        """What the parent passes to `Child.send` arrives here."""

    def send(self, **message: Any) -> None:
        """Write the keyword arguments to the parent as one line of JSON."""
        self._write(_json_line(message))

    def show(self, message: str, level: Level) -> None:
        self.send(note=message, level=level)

    def advance(self, done: int, total: int, unit: str = "step", **metrics: float) -> None:
        self.send(advance=[done, total, unit], metrics=metrics)

    def fail(self, raised: BaseException) -> MlkitError:
        """Report an exception to the parent, and return it as an MlkitError. A bug's traceback goes to the log."""
        error = explain(raised)
        if error.code == "internal_error":
            traceback.print_exception(raised)
        self.send(error=error.pack())
        return error


def relay(message: Mapping[str, Any], progress: Progress) -> None:
    """Pass a child's report on to the caller's own progress, or raise its error."""
    match message:
        case {"note": note, "level": level}:
            progress.note(note, level)
        case {"advance": [done, total, unit], "metrics": metrics}:
            progress.advance(done, total, unit, **metrics)
        case {"error": error}:
            raise MlkitError.unpack(error)


class Child:
    """A child process. Unless it is `detached`, it ends when the `with` block does, or when this process dies.

    It has a session of its own, so that Ctrl-C reaches only the parent, which decides what becomes of it.
    """

    def __init__(
        self,
        module: str,
        argument: Any = None,
        *,
        detached: bool = False,
        log: Path | None = None,
        environment: Mapping[str, str] | None = None,
        piped: IO[bytes] | None = None,
    ) -> None:
        """Start a process that runs `main(argument, channel)` of `module`.

        What it prints goes to `log`, or by default to this process's standard error. A detached child can read the
        content of `piped` on its standard input.
        """
        settings = {"argument": argument, "detached": detached, "tool_names": current_tool_names()}
        with ExitStack() as stack:
            # An attached child watches this pipe to learn of its parent's end. A detached one must outlive it.
            stdin: int | IO[bytes] = subprocess.PIPE
            if detached:
                stdin = stack.enter_context(tempfile.TemporaryFile())
                stdin.write(_json_line(settings))
                if piped:
                    shutil.copyfileobj(piped, stdin)
                stdin.seek(0)
            self.process = subprocess.Popen(
                # -P keeps files in the working folder from shadowing modules.
                [sys.executable, "-P", "-m", __spec__.name, module],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(log.open("ab")) if log else None,
                env={**os.environ, **_python_path_for_child(), **(environment or {})},
                start_new_session=True,
            )
        if not detached:
            self.send(settings)
        self._messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, request: Any) -> None:
        """Pass a request to a child that is not detached, and that has said that it is ready."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # If the child has died, `result` reports that.
            self.process.stdin.write(_json_line(request))
            self.process.stdin.flush()

    def result(self, progress: Progress, seconds: float = math.inf) -> Any:
        """Wait for the child's next result, and relay its reports meanwhile. Raise `TimeoutError` after `seconds`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            progress.check_stop()
            with suppress(queue.Empty):
                message = self._messages.get(timeout=POLL_SECONDS)
                if message is None:
                    self._messages.put(None)  # A later call must find the end of the output too.
                    raise self._death_error()
                if "result" in message:
                    return message["result"]
                relay(message, progress)
        raise TimeoutError

    def result_in_background(
        self, progress: Progress, on_failure: Callable[[BaseException], None] = lambda error: None
    ) -> Future[Any]:
        """Return the future result of a child whose notes are to be shown as they come, while the caller goes on.

        A thread shows them, and calls `on_failure` before the future gets an error.
        """
        future = Future[Any]()
        only_notes = Progress()

        def wait() -> None:
            try:
                with only_notes.copying_to(progress.show):
                    future.set_result(self.result(only_notes))
            except BaseException as error:  # noqa: BLE001 - The future hands it to the caller.
                try:
                    on_failure(error)
                finally:
                    future.set_exception(error)

        threading.Thread(target=wait, daemon=True).start()
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self, grace_seconds: float = GRACE_SECONDS) -> None:
        """Ask the child to end by closing its standard input, and kill it if it has not after `grace_seconds`."""
        with suppress(subprocess.TimeoutExpired, BrokenPipeError):
            if self.process.stdin:
                self.process.stdin.close()
                self.process.wait(grace_seconds)
        self.process.kill()
        self.process.wait()

    def _read_messages(self) -> None:
        """Queue each message that the child writes, and then None when its output ends."""
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # A library may print while Python starts.
                    self._messages.put(dict(json.loads(line)))
        self._messages.put(None)

    def _death_error(self) -> Failed:
        """Return the error for a child that ended without a result."""
        code = self.process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
        return Failed("process_died", f"The process {how}.", "Memory may have run out; free some.")


def _json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _python_path_for_child() -> dict[str, str]:
    """Return the environment that makes a child run this copy of mlkit, and not another that it could import."""
    if Path(sysconfig.get_path("purelib")) == CODE:
        return {}
    if inherited := os.environ.get("PYTHONPATH"):
        return {"PYTHONPATH": f"{CODE}{os.pathsep}{inherited}"}
    return {"PYTHONPATH": str(CODE)}


def _listen_to_parent(pipe: IO[bytes], channel: Channel) -> None:
    """Pass on the parent's requests until it closes the pipe or dies, and then end this process."""
    for line in pipe:
        if line.endswith(b"\n"):  # The parent may have died in the middle of a line.
            channel.requests.put(json.loads(line))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)  # A call into native code heeds no signal, so the process may still be here.
    os._exit(1)


def _run_as_child(module: str) -> int:
    """Run the `main` of a module, report its result or error to the parent, and return the exit code."""
    gc.set_threshold(50_000)  # Collecting garbage would otherwise take a quarter of the imports' time.
    # The protocol keeps the original standard output. Whatever a library prints goes to standard error.
    to_parent = os.dup(1)
    os.dup2(2, 1)

    def write(line: bytes) -> None:
        with suppress(BrokenPipeError):  # A detached child goes on without its parent.
            while line:
                written = os.write(to_parent, line)
                line = line[written:]

    channel = Channel(write)
    first_line = sys.stdin.buffer.readline()
    if not first_line.endswith(b"\n"):  # The parent died as it started this process.
        return 1
    greeting = json.loads(first_line)
    set_process_spelling(greeting["tool_names"])
    try:
        with channel.handling_signals():
            if not greeting["detached"]:
                # The thread gets a file of its own, since Python cannot exit while a thread is reading `sys.stdin`.
                pipe = os.fdopen(os.dup(0), "rb")
                threading.Thread(target=_listen_to_parent, args=(pipe, channel), daemon=True).start()
            result = importlib.import_module(module).main(greeting["argument"], channel)
            channel.send(result=result)
    except (Exception, KeyboardInterrupt) as raised:  # noqa: BLE001 - Every error is reported to the parent.
        return channel.fail(raised).exit_code
    return 0


if __name__ == "__main__":
    sys.exit(_run_as_child(sys.argv[1]))
