"""Lets a handler report what it is doing, and learn that it should stop."""

import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any, Literal

from mlkit_core.errors import Interrupted, MlkitError
from mlkit_core.text import printable

Level = Literal["info", "warning"]
Listener = Callable[[str, Level], None]

INTERRUPT_SECONDS = 0.5
_warn_current_caller: ContextVar[Callable[[str], None] | None] = ContextVar("warn_current_caller", default=None)


def warn_caller(message: str) -> None:
    """Warn whoever called the operation that this thread runs, from code that is not given its `Progress`.

    Python's own warnings belong to the whole process, so an MCP server could not tell which call one is for.
    """
    if warn := _warn_current_caller.get():
        warn(message)
    else:
        warnings.warn(message, stacklevel=2)


class Progress:
    """Connects a handler to its caller. This class shows nothing; a front end overrides `show` and `advance`."""

    def __init__(self) -> None:
        self.stop_requested = False
        self.on_emit: Callable[[Any], None] = lambda item: None
        self.has_standard_output = False
        """This is True if what is emitted reaches the caller's standard output, as it does for a command."""
        self._stops_gracefully = False
        self._stop_wanted: Callable[[], bool] = lambda: False
        self._listeners: list[Listener] = [self.show]

    def note(self, message: str, level: Level = "info") -> None:
        """Say what is happening."""
        for listener in self._listeners:
            listener(message, level)

    def warn(self, message: str) -> None:
        """Say something that the user should not miss."""
        self.note(message, "warning")

    def warn_all(self, messages: list[str]) -> list[str]:
        """Warn of each message, and return the list so that it can go into the result."""
        for message in messages:
            self.warn(message)
        return messages

    def emit(self, item: Any) -> None:
        """Hand over a part of the result before the rest, as when following a log."""
        self.on_emit(item)

    def should_stop(self) -> bool:
        """Return whether the caller, or another process, has asked for the work to stop."""
        return self.stop_requested or self._stop_wanted()

    def check_stop(self) -> None:
        """Raise Interrupted if the work should stop."""
        if self.should_stop():
            raise Interrupted("cancelled", "Cancelled.", "Run the command again.")

    def show(self, message: str, level: Level) -> None:
        """Display a note or a warning. Handlers call `note` or `warn` instead, which reach every listener."""

    def advance(self, done: int, total: int, unit: str = "step", **metrics: float) -> None:
        """Report that `done` of `total` units are finished."""

    @contextmanager
    def copying_to(self, listener: Listener) -> Iterator[None]:
        """Send each note and warning to `listener` as well, within the block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def collecting_warnings(self) -> Iterator[list[str]]:
        """Yield a list to which each distinct warning in the block is added."""
        collected: list[str] = []

        def collect(message: str, level: Level) -> None:
            if level == "warning" and message not in collected:
                collected.append(message)

        with self.copying_to(collect):
            yield collected

    @contextmanager
    def as_current_caller(self) -> Iterator[None]:
        """Receive each distinct message that `warn_caller` is given within the block."""
        token = _warn_current_caller.set(cache(self.warn))
        try:
            yield
        finally:
            _warn_current_caller.reset(token)

    @contextmanager
    def relaying_python_warnings(self) -> Iterator[None]:
        """Report each `warnings.warn` within the block as a warning of mlkit's own."""

        def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
            if not issubclass(category, DeprecationWarning | ResourceWarning):  # Those are for programmers.
                self.warn(str(message))

        with warnings.catch_warnings():
            warnings.showwarning = show
            yield

    @contextmanager
    def graceful_stop(self) -> Iterator[None]:
        """Make a first signal within the block only set `stop_requested`, which the handler must then poll."""
        self._stops_gracefully = True
        try:
            yield
        finally:
            self._stops_gracefully = False

    @contextmanager
    def polling(self, stop_wanted: Callable[[], bool]) -> Iterator[None]:
        """Make `should_stop` also call `stop_wanted` within the block, so that another process can stop the work."""
        previous = self._stop_wanted
        self._stop_wanted = stop_wanted
        try:
            yield
        finally:
            self._stop_wanted = previous

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Raise KeyboardInterrupt in work that should stop and does not poll, such as loading a model.

        A thread polls `should_stop`, and sends this process a SIGTERM. It waits for a second poll, so that work which
        does poll can stop by itself. Outside `handling_signals`, nothing is sent.
        """
        has_ended = threading.Event()

        def watch() -> None:
            was_wanted = False
            while not has_ended.wait(INTERRUPT_SECONDS):
                if was_wanted:
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
                with suppress(MlkitError):  # The store may be busy.
                    was_wanted = self.should_stop()

        watcher = threading.Thread(target=watch, daemon=True)
        if signal.getsignal(signal.SIGTERM) != self._on_signal:
            yield
            return
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Treat Ctrl-C, SIGTERM and a closed terminal alike within the block. Only the main thread may use this."""
        numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
        # An ignored signal stays ignored, as nohup expects.
        handled = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
        previous = {number: signal.signal(number, self._on_signal) for number in handled}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = self.stop_requested and number == signal.SIGINT
        if is_second_ctrl_c or not self._stops_gracefully:
            raise KeyboardInterrupt
        self.stop_requested = True


class LineProgress(Progress):
    """Reports in plain lines, for logs: every note, and about twenty of a task's steps."""

    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write = write

    def show(self, message: str, level: Level) -> None:
        # A closed terminal or pipe is no reason to lose the work.
        with suppress(OSError):
            self._write(printable(f"Warning: {message}" if level == "warning" else message))

    def advance(self, done: int, total: int, unit: str = "step", **metrics: float) -> None:
        interval = max(1, total // 20)
        if done in (1, total) or done % interval == 0:
            self.show(f"{unit} {done}/{total}  {format_metrics(metrics)}".rstrip(), "info")


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Return metrics on one line, such as "loss 1.234  lr 0.0002"."""
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
