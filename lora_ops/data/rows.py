"""Reads data files as chats and texts, before any tokenizer is involved."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lora_ops.data.formats import Format, FormatFinder
from lora_ops.data.messages import Conversation
from lora_ops.data.notes import Notes
from lora_ops.data.pairs import Pair
from lora_ops.data.records import InvalidRow, Record, column_key, list_columns
from lora_ops.data.sources import display_name, open_table

MAX_COLUMN_WARNINGS = 10


class Row(NamedTuple):
    file: str
    place: str
    """With the file's name, if there are several."""
    columns: tuple[str, ...]
    content: Conversation | Pair | str
    is_document: bool = False
    """Whether it is a whole text file."""
    id: Any = None

    @property
    def chats(self) -> list[Conversation]:
        if isinstance(self.content, Conversation):
            return [self.content]
        return [] if isinstance(self.content, str) else [*self.content]

    @property
    def where(self) -> str:
        return self.place if self.place.startswith(self.file) else f"{self.file}, {self.place}"


class RowReader:
    """Each file has one format, which its first row decides."""

    def __init__(self, finder: FormatFinder, encoding: str | None, notes: Notes) -> None:
        self.containers: list[str] = []
        self.formats: list[str] = []
        self._finder, self._encoding, self._notes = finder, encoding, notes

    def read(self, files: list[str]) -> Iterator[Row]:
        for located in files:
            name, rows = display_name(located), 0
            for rows, row in enumerate(self._read_file(located, name, len(files) > 1), start=1):  # noqa: B007
                yield row
            if not rows and len(files) > 1:
                self._notes.warn(f"{name} has no usable rows.")

    def _read_file(self, located: str, name: str, among_several: bool) -> Iterator[Row]:
        form, seen = None, set[str]()
        with open_table(located, self._encoding, self._finder, self._notes.warn) as table:
            self.containers.append(table.container)
            for record in table.records:
                place, columns = f"{name}, {record.place}" if among_several else record.place, tuple(record.fields)
                try:
                    if record.problem:
                        raise InvalidRow(record.problem)
                    if any(value is not None and value != "" for value in record.fields.values()):
                        form = form or self._detect_format(name, record)
                        self._warn_of_new_columns(name, form, record, seen)
                        own_id = next((value for key, value in record.fields.items() if column_key(key) == "id"), None)
                        yield Row(name, place, columns, form.read(record.fields), table.container == "text", own_id)
                    elif table.container.startswith("json"):  # in a table, such a row is only spacing
                        self._notes.warn(f"{name} has rows without any value, which are left out.")
                except InvalidRow as problem:
                    self._notes.reject(f"{name}, {record.place}", place, str(problem), list(columns), record.skippable)

    def _detect_format(self, name: str, record: Record) -> Format:
        if self._notes.skip_invalid and not self._finder.recognises(record.fields):
            raise InvalidRow(f"the format of its columns ({list_columns(record.fields)}) is not recognised")
        found = self._finder.find(f"{name}, {record.place}", record.fields)
        self.formats.append(found.name)
        return found

    def _warn_of_new_columns(self, name: str, form: Format, record: Record, seen: set[str]) -> None:
        new = [column for column in record.fields if column not in seen]
        if new and len(self._notes.warnings) < MAX_COLUMN_WARNINGS:
            seen.update(new)
            if unused := [column for column in new if not form.uses(column_key(column), record.fields[column])]:
                self._notes.warn(f"{name} was read as {form.name}, without its columns {list_columns(unused)}.")
