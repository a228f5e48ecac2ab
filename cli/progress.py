"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from tqdm import tqdm

from mlkit_core.progress import LineProgress, Progress, format_figures

from .output import echo


class BarProgress(LineProgress):
    def __init__(self) -> None:
        super().__init__(lambda line: tqdm.write(line, file=sys.stderr))
        self._bar: tqdm[NoReturn] | None = None

    def advance(self, done: int, total: int, **figures: float) -> None:
        if self._bar is None:
            self._bar = tqdm(total=total, initial=done, unit="step", dynamic_ncols=True, file=sys.stderr)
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
        with progress.handling_signals(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: progress.warn(str(message))
            yield progress
    finally:
        if isinstance(progress, BarProgress):
            progress.close()
