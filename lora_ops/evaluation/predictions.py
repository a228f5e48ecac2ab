"""Writes predictions in the input's order, to standard output or to a file that a later run can finish.

Replies end out of order, and the file only ever holds the input's first rows. So each reply is first added to a
journal beside the file, which is removed once the file is whole. The journal's first line is a digest of all that
decides the predictions. Each further line is one of these:

    [index, line]             a finished prediction
    {"written_bytes": size}   how much of the file has been written

Together they give the file's exact content, so a later run can tell whether someone has edited it.
"""

import json
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from mlkit_core.errors import BadInput
from mlkit_core.files import sole_writer
from mlkit_core.links import open_unlinked
from mlkit_core.operation import DataLine
from mlkit_core.outputs.publishing import in_the_way
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.text import digest_of

Line = dict[str, Any]
"""This is the JSON object on one line of a file."""

_JOURNAL_HEADER = re.compile(rb"[0-9a-f]{32}")


class PrintedPredictions:
    """Hands each line to standard output as soon as all the lines before it are there."""

    def __init__(self, progress: Progress) -> None:
        self.lines: dict[int, dict[str, Any]] = {}
        self._progress = progress
        self._printed_rows = 0

    @property
    def after_interruption(self) -> str:
        """Return the hint to give if the run is interrupted."""
        return f"Predictions on standard output cannot be continued. For that, give {flag('--output')} a file."

    def __enter__(self) -> Self:
        return self

    def add(self, index: int, line: dict[str, Any]) -> None:
        """Take the prediction for row `index`, and print every line that is now next in order."""
        self.lines[index] = line
        while self._printed_rows in self.lines:
            self._progress.emit(DataLine(content=self.lines[self._printed_rows]))
            self._printed_rows += 1

    def __exit__(self, *_: object) -> None:
        pass


class PredictionsFile:
    """Writes predictions to a JSON Lines file. Entering it restores the `lines` of an interrupted run."""

    after_interruption = "The finished rows are kept. Run the same command again to go on."

    def __init__(self, path: Path, work: str, rows: int, overwrite: bool) -> None:
        """Prepare a file of `rows` lines. `work` is a text that names all that decides the predictions."""
        self.lines: dict[int, dict[str, Any]] = {}
        self._path = path
        self.journal_path = path.with_name(f".{path.name}.unfinished")
        self._digest = digest_of(work).encode()
        self._row_count = rows
        self._overwrite = overwrite
        self._stack = ExitStack()
        self._written_rows = 0
        self._is_open = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(sole_writer(self._path.parent, self._path.name))
            journal_digest, *entries = self._read_journal().split(b"\n")
            if journal_digest and not _JOURNAL_HEADER.fullmatch(journal_digest):
                raise in_the_way(self.journal_path, "the journal of the predictions")
            written_bytes = self._restore(entries) if journal_digest == self._digest else 0
            if self._path.exists() and not self._overwrite:
                self._require_own_file(journal_digest, written_bytes)
            self._stack = stack.pop_all()
        return self

    def add(self, index: int, line: dict[str, Any]) -> None:
        """Put the prediction for row `index` in the journal, and write every line that is now next in order."""
        self._open()
        self._add_to_journal([index, line])
        self.lines[index] = line
        self._write_ready_lines()

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if len(self.lines) == self._row_count:
                self._open()
                self._write_ready_lines()
                self.journal_path.unlink()

    def _read_journal(self) -> bytes:
        if not os.path.lexists(self.journal_path):
            return b""
        with open_unlinked(self.journal_path) as journal:
            journal.seek(0)
            return journal.read()

    def _restore(self, entries: list[bytes]) -> int:
        """Take over the replies of an interrupted run, and return how many bytes it is known to have written."""
        written_bytes = 0
        for entry in entries:
            with suppress(ValueError):  # An entry may have been cut short.
                match json.loads(entry):
                    case {"written_bytes": int(size)}:
                        written_bytes = size
                    case [int(index), dict(line)]:
                        self.lines[index] = line
        return written_bytes

    def _require_own_file(self, journal_digest: bytes, written_bytes: int) -> None:
        """Refuse the existing file, unless it is just what an interrupted run of the same work wrote."""
        if not journal_digest:
            problem = "exists"
        elif journal_digest != self._digest:
            problem = "holds an unfinished run with other data or settings"
        elif self._was_edited(written_bytes):
            problem = "has been changed since its run was interrupted"
        else:
            return
        hint = f"Choose another {flag('--output')}, or pass {flag('--overwrite')}."
        raise BadInput("output_exists", f"{self._path} {problem}.", hint)

    def _was_edited(self, written_bytes: int) -> bool:
        """Return whether the file holds anything but a start of the journal's lines, or is too short."""
        expected: list[bytes] = []
        while len(expected) in self.lines:
            expected.append(json_line(self.lines[len(expected)]))
        content = self._path.read_bytes()
        # A run that was killed may have written more than its journal says, up to the middle of a line.
        return len(content) < written_bytes or not b"".join(expected).startswith(content)

    def _open(self) -> None:
        """Open the files with the first reply, so that an earlier file survives if the model fails to load."""
        if self._is_open:
            return
        self._journal = self._stack.enter_context(open_unlinked(self.journal_path))
        if not self.lines:
            self._journal.truncate(0)
            self._journal.write(self._digest)
        self._journal.write(b"\n")  # This ends the header, or an entry that an interrupted run cut short.
        self._add_to_journal({"written_bytes": 0})

        if self._path.exists() and self._path.stat().st_nlink > 1:
            self._path.unlink()  # The file's other names keep their content.
        self._file = self._stack.enter_context(open_unlinked(self._path))
        self._file.truncate(0)
        self._file.seek(0)
        self._is_open = True

    def _write_ready_lines(self) -> None:
        """Append the lines that no unfinished row precedes, and note the file's size in the journal."""
        while self._written_rows in self.lines:
            self._file.write(json_line(self.lines[self._written_rows]))
            self._written_rows += 1
        self._file.flush()
        self._add_to_journal({"written_bytes": self._file.tell()})

    def _add_to_journal(self, entry: Any) -> None:
        self._journal.write(json.dumps(entry, default=str).encode() + b"\n")
        self._journal.flush()


def json_line(line: dict[str, Any]) -> bytes:
    return (json.dumps(line, ensure_ascii=False, default=str) + "\n").encode(errors="replace")
