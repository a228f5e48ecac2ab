"""How a handler reports what it is doing, and learns that it should stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Progress:
    """Discards every report. A front end overrides the three reporting methods."""

    def __init__(self) -> None:
        self.stop_requested = False
        self._stops_gracefully = False

    def note(self, message: str) -> None:
        """Say what is happening."""

    def warn(self, message: str) -> None:
        """Say something that the user should not miss."""

    def advance(self, done: int, total: int, **figures: float) -> None:
        """Report that `done` of `total` steps are finished."""

    @contextmanager
    def graceful_stop(self) -> Iterator[None]:
        """Within this block a first signal only sets `stop_requested`, which the handler promises to poll."""
        self._stops_gracefully = True
        try:
            yield
        finally:
            self._stops_gracefully = False

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Treat Ctrl-C, SIGTERM and a closed terminal alike. For the main thread only."""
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
        insisting = self.stop_requested and number == signal.SIGINT
        if insisting or not self._stops_gracefully:
            raise KeyboardInterrupt
        self.stop_requested = True
