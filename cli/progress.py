"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mlkit_core.progress import LineProgress, Progress, format_figures

from .output import echo


class BarProgress(LineProgress):
    def __init__(self) -> None:
        super().__init__(lambda line: self._bar.write(line, sys.stderr) if self._bar else echo(line, err=True))
        self._bar: Any = None

    def advance(self, done: int, total: int, unit: str = "step", **figures: float) -> None:
        from tqdm import tqdm

        if self._bar is None or self._bar.total != total:
            self.close()
            self._bar = tqdm(total=total, initial=done, unit=unit, dynamic_ncols=True, file=sys.stderr)
        self._bar.set_postfix_str(format_figures(figures), refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()


@contextmanager
def terminal_progress(quiet: bool) -> Iterator[Progress]:
    """Also turns signals into a request to stop, and Python's warnings into mlkit's."""
    if quiet:
        progress = Progress()
    else:
        progress = BarProgress() if sys.stderr.isatty() else LineProgress(lambda line: echo(line, err=True))
    try:
        with progress.handling_signals(), progress.relaying_python_warnings():
            yield progress
    finally:
        if isinstance(progress, BarProgress):
            progress.close()
