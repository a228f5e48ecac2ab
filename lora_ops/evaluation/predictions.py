"""A file of predictions, which a later run can finish.

Replies end out of order, and the file only ever holds the input's first rows. So each is first added to a journal
beside it, which is removed once the file is whole.
"""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from mlkit_core.errors import BadInput
from mlkit_core.files import sole_writer
from mlkit_core.text import digest_of


class PredictionsFile:
    def __init__(self, path: Path, work: str, rows: int, overwrite: bool) -> None:
        """`work` names all that decides the predictions."""
        self.lines: dict[int, dict[str, Any]] = {}
        self._path, self._journal_path = path, path.with_name(f".{path.name}.unfinished")
        self._work, self._rows, self._overwrite = digest_of(work), rows, overwrite
        self._stack, self._written, self._is_open = ExitStack(), 0, False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(sole_writer(self._path.parent, self._path.name))
            work, *entries = (self._journal_path.read_bytes() if self._journal_path.exists() else b"").split(b"\n")
            if work.decode() == self._work:
                for entry in entries:
                    with suppress(ValueError):  # the last may have been cut short
                        self.lines.update([json.loads(entry)])
            elif self._path.exists() and not self._overwrite:
                what = "holds an unfinished run with other data or settings" if work else "exists"
                raise BadInput(
                    "output_exists", f"{self._path} {what}.", "Choose another --output, or pass --overwrite."
                )
            self._stack = stack.pop_all()
        return self

    def add(self, index: int, line: dict[str, Any]) -> None:
        self._open()
        self._journal.write(json.dumps([index, line], default=str) + "\n")
        self.lines[index] = line
        self._write_next()

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if len(self.lines) == self._rows:
                self._open()
                self._write_next()
                self._journal_path.unlink()

    def _open(self) -> None:
        """Only with the first reply, so that a model that does not load costs no earlier file."""
        if not self._is_open:
            self._journal = self._stack.enter_context(self._journal_path.open("a" if self.lines else "w", buffering=1))
            self._journal.write("\n" if self.lines else f"{self._work}\n")
            self._file = self._stack.enter_context(
                self._path.open("w", encoding="utf-8", errors="replace", buffering=1)
            )
            self._is_open = True

    def _write_next(self) -> None:
        while self._written in self.lines:
            self._file.write(json.dumps(self.lines[self._written], ensure_ascii=False, default=str) + "\n")
            self._written += 1
