"""Finds a source of data, which is a file, standard input or a Hub dataset, and opens it with the right reader.

The content decides how a file is read. Only prose is told by its name, which must end in .txt or .md.
"""

import io
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO

from lora_ops.data.arrow_reader import read_hub_dataset, read_parquet
from lora_ops.data.clearml_datasets import is_dataset, pinned
from lora_ops.data.csv_reader import find_layout, read_csv
from lora_ops.data.earlier_rules import sheet_as_read_before
from lora_ops.data.encoding import open_text
from lora_ops.data.expansion import ExpansionLimit, decompress_gzip
from lora_ops.data.format_finder import FormatFinder
from lora_ops.data.headers import TableLayout
from lora_ops.data.json_reader import has_json_near_start, read_json, starts_with_json
from lora_ops.data.nearby import data_files_near
from lora_ops.data.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Table, Warn
from mlkit_core.confinement import is_confined, permitted
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.spelling import by_front_end, flag

STDIN = "-"
_HUB_NAME = re.compile(r"(?P<path>(?P<owner>\w[\w-]*)/[\w.-]+)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>\S+))?")
"""A dataset on the Hub is named as OWNER/NAME[:SUBSET][@SPLIT]."""
DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|md|parquet|xlsx)(\.gz)?$", re.IGNORECASE)
_FILE_SUFFIX = re.compile(rf"{DATA_SUFFIX.pattern}|\.(xls|gz|zip)$", re.IGNORECASE)
_PROSE_SUFFIX = re.compile(r"\.(txt|md)(\.gz)?$", re.IGNORECASE)
_GZIP_START = b"\x1f\x8b"
_PARQUET_START = b"PAR1"
_ZIP_START = b"PK\x03\x04"
_MAX_GZIP_LAYERS = 2
"""A download may compress a gzip file once more."""
_UNREADABLE = {
    _GZIP_START: f"compressed with gzip more than {_MAX_GZIP_LAYERS} times",
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old format, or one with a password",
    b"version https://git-lfs": "a Git LFS pointer, not the data itself",
}
"""A file that begins with these bytes cannot be read, and the error says what it is."""


def locate(data: str | Sequence[str] | None) -> str | list[str]:
    """Check that each source exists, and return it in a form that can be found again from any folder.

    A path becomes absolute, and a ClearML Dataset is named by its id. A name on the Hub, and "-", stay as they are.
    """
    if data is None:
        hint = by_front_end(command_line="Give a file, or - for standard input.", tool="Give a file.")
        raise BadInput("missing_argument", f"{flag('--data')} is required.", hint)
    if isinstance(data, str):
        return _locate_one(data)
    return [_locate_one(source) for source in data]


def as_list(data: str | Sequence[str] | None) -> list[str]:
    """Return the sources as a list, whether there is none, one or several."""
    return [data] if isinstance(data, str) else list(data or ())


def _locate_one(data: str) -> str:
    if data == STDIN:
        if is_confined() or sys.stdin is None or sys.stdin.isatty():
            raise BadInput("no_input", "Nothing is piped to standard input.", "Pipe the data in, or name a file.")
        return data
    if is_dataset(data):
        return pinned(data)
    path = permitted(data)
    if path.exists():
        return str(path.absolute())
    if _is_hub_name(data):
        return data
    hint = "Check the path."
    if nearby := data_files_near(path, DATA_SUFFIX):
        hint += f" These data files are nearby: {', '.join(nearby)}."
    raise NotFound("data_not_found", f"There is no file {data}.", hint)


def _is_hub_name(data: str) -> bool:
    """Tell OWNER/NAME on the Hub from a mistyped path, which has a file's suffix or begins with a real folder."""
    hub = _HUB_NAME.fullmatch(data)
    return hub is not None and not _FILE_SUFFIX.search(data) and not Path(hub["owner"]).exists()


def display_name(located: str) -> str:
    """Return the name of a located source for messages. A path below the working folder is made relative."""
    if located == STDIN:
        return "standard input"
    path = Path(located)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return located


@contextmanager
def open_table(
    located: str, encoding: str | None, finder: FormatFinder, warn: Warn, earlier_rules: bool
) -> Iterator[Table]:
    """Open a source that `locate` returned. Its records can be read until the block ends.

    `finder` helps to tell a header from a title. `earlier_rules` reads the file as an earlier mlkit did, for a resumed
    run.
    """
    if hub := _HUB_NAME.fullmatch(located):
        yield read_hub_dataset(located, hub["path"], hub["subset"], hub["split"])
        return
    with ExitStack() as stack:
        file = sys.stdin.buffer if located == STDIN else stack.enter_context(permitted(located).open("rb"))
        if located == STDIN or not file.seekable():
            file = stack.enter_context(_seekable_copy(file))
        yield _read_file(file, display_name(located), encoding, finder, warn, earlier_rules)


@contextmanager
def _seekable_copy(stream: BinaryIO) -> Iterator[BinaryIO]:
    """Copy a pipe to a temporary file, which can be read more than once."""
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.seek(0)
        yield file


def _read_file(
    file: BinaryIO,
    name: str,
    encoding: str | None,
    finder: FormatFinder,
    warn: Warn,
    earlier_rules: bool,
) -> Table:
    """Decompress a file if need be, and hand it to the reader that its first bytes call for."""
    packed_bytes = file.seek(0, io.SEEK_END)
    limit = ExpansionLimit(name, math.inf) if earlier_rules else ExpansionLimit.for_file(name, packed_bytes)
    for _ in range(_MAX_GZIP_LAYERS):
        if _first_bytes(file).startswith(_GZIP_START):
            file = io.BytesIO(decompress_gzip(file, limit))

    start = _first_bytes(file)
    if start.startswith(_PARQUET_START):
        return read_parquet(file, limit)
    if start.startswith(_ZIP_START):
        if earlier_rules:
            table = _read_text(sheet_as_read_before(file), name, finder, warn)
            return replace(table, container="xlsx")
        from lora_ops.data.excel_reader import read_workbook  # Importing openpyxl is slow.

        return read_workbook(file, limit, finder, warn)
    for magic, kind in _UNREADABLE.items():
        if start.startswith(magic):
            hint = "Give the data itself as JSONL, JSON, CSV, TSV, Parquet or .xlsx."
            raise BadInput("unknown_container", f"{name} is {kind}.", hint)
    text = open_text(file.read(), name, encoding, warn)
    return _read_text(text, name, finder, warn)


def _first_bytes(file: BinaryIO) -> bytes:
    """Return the bytes by which a file's kind is told, and leave the file at its start."""
    file.seek(0)
    start = file.read(32)
    file.seek(0)
    return start


def _read_text(text: TextIO, name: str, finder: FormatFinder, warn: Warn) -> Table:
    """Read a text as JSON, as prose or as a delimited table, whichever it is."""
    if starts_with_json(text):
        return read_json(text, name)
    layout = find_layout(text, finder.recognises)
    may_be_prose = _PROSE_SUFFIX.search(name) and not finder.names_columns
    if may_be_prose and not _is_saved_table(text, layout, finder):
        text.seek(0)
        whole_text = Record("line 1", {"text": text.read().removeprefix("\ufeff")})
        return Table("text", iter([whole_text]))
    if finder.recognises(layout.names):
        return read_csv(text, layout, name, warn)
    if has_json_near_start(text):
        return read_json(text, name)
    if not layout.names:
        # Either the file is blank, or its first line is too long to be split into cells.
        text.seek(0)
        if len(text.readline(MAX_ROW_CHARACTERS + 2)) > MAX_ROW_CHARACTERS + 1:
            raise BadInput("invalid_row", f"{name}, line 1: {TOO_LONG}.", "Check that it is the right file.")
        return Table("csv", iter(()))
    raise finder.unknown_format_error(f"{name}, line {layout.header_line}", layout.names)


def _is_saved_table(text: TextIO, layout: TableLayout, finder: FormatFinder) -> bool:
    """Return whether a .txt or .md file is a table, as a spreadsheet may save it, and not prose."""
    if finder.recognises(layout.names):
        # Prose may have a line that says "Text", or a table in Markdown. Those are headers only on the first line.
        could_be_prose = len(layout.names) == 1 or layout.delimiter == "|"
        return layout.header_line == 1 or not could_be_prose
    # Without a known header, it is a table if its first lines all have the same number of tabs, not counting indents.
    text.seek(0)
    first_lines = [line.strip(" \n").lstrip("\t") for line in islice(text, 20) if line.strip()]
    tab_counts = {line.count("\t") for line in first_lines}
    return len(first_lines) > 1 and len(tab_counts) == 1 and tab_counts != {0}
