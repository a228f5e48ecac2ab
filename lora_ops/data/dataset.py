"""Loads a data file as examples, keeping account of every row that is not used as it stands."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np

from lora_ops.data.examples import Encoder, Example
from lora_ops.data.formats import Format, FormatFinder
from lora_ops.data.limits import DEFAULT_MAX_LENGTH
from lora_ops.data.records import InvalidRow, Record, column_key, list_columns
from lora_ops.data.sources import display_name, open_table
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.units import counted

NOTES_PER_KIND = 100
NAMED_IN_WARNING = 5
MAX_COLUMN_WARNINGS = 10

NoteKind = Literal["invalid", "nothing_to_learn", "truncated"]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    prompt_column: str | None = None
    response_column: str | None = None
    trained_columns: tuple[str | None, str | None] = (None, None)
    """The columns that the adapter was trained on. They are used if none are named and the data has them."""
    encoding: str | None = None
    skip_invalid: bool = False
    max_length: int | None = None
    max_positions: int | None = None
    """The model's own limit."""
    now: datetime | None = None
    """The time that chat templates are given."""


class RowNote(NamedTuple):
    row: str
    kind: NoteKind
    reason: str


@dataclass(kw_only=True)
class Dataset:
    name: str
    max_length: int
    container: str = ""
    format: str = ""
    examples: list[Example] = field(default_factory=list)
    stop_token_ids: set[int] = field(default_factory=set)
    notes: list[RowNote] = field(default_factory=list)
    note_counts: Counter[NoteKind] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def supervised_special_ids(self, tokenizer: Any) -> set[int]:
        supervised = np.concatenate([example.token_ids[example.supervised] for example in self.examples])
        return set(np.flatnonzero(np.bincount(supervised)).tolist()) & set(tokenizer.added_tokens_decoder)

    def counts(self) -> dict[str, Any]:
        """The fields of `results.DataCounts`."""
        skipped = self.note_counts["invalid"] + self.note_counts["nothing_to_learn"]
        return {"skipped_rows": skipped, "truncated_rows": self.note_counts["truncated"], "warnings": self.warnings}


def load_dataset(located: str, config: DataConfig, tokenizer: Any, progress: Progress) -> Dataset:
    dataset = Dataset(name=display_name(located), max_length=_max_length(config.max_length, config.max_positions))
    _Loader(dataset, config, tokenizer, progress).load(located)
    return dataset


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(len(example).to_bytes(4) + example.token_ids.tobytes() + example.supervised.tobytes())
    return digest.hexdigest()


def _max_length(wanted: int | None, limit: int | None) -> int:
    if wanted and limit and wanted > limit:
        message = f"--max-length is {wanted:,}, and the model takes at most {limit:,} tokens."
        raise BadInput("invalid_argument", message, f"Use --max-length {limit} or less.")
    return wanted or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)


class _Loader:
    def __init__(self, dataset: Dataset, config: DataConfig, tokenizer: Any, progress: Progress) -> None:
        self._dataset = dataset
        self._config = config
        self._progress = progress
        self._finder = FormatFinder(config.prompt_column, config.response_column, config.trained_columns)
        self._encoder = Encoder(tokenizer, self._warn, config.now)
        self._seen_columns: set[str] = set()
        self._format: Format | None = None

    def load(self, located: str) -> None:
        dataset = self._dataset
        with open_table(located, self._config.encoding, self._finder, self._warn) as table:
            dataset.container = table.container
            for record in table.records:
                try:
                    self._add(record)
                except InvalidRow as problem:
                    self._reject(record, str(problem))
        dataset.stop_token_ids = self._encoder.stop_token_ids
        if not dataset.examples:
            raise self._nothing_left()
        self._summarise("invalid", "skipped as invalid")
        self._summarise("nothing_to_learn", "skipped with nothing to learn")
        self._summarise("truncated", f"cut to {dataset.max_length:,} tokens")

    def _add(self, record: Record) -> None:
        if record.problem:
            raise InvalidRow(record.problem)
        if all(value is None or value == "" for value in record.fields.values()):
            return
        self._format = self._format or self._detect_format(record)
        self._warn_of_new_columns(record, self._format)
        example = self._encoder.encode(record.place, self._format.read(record.fields))
        length, limit = len(example), self._dataset.max_length
        kept = example.cut(limit) if length > limit else example
        if not example.supervised.any():
            self._note(record, "nothing_to_learn", "it has no reply, or an empty one")
        elif not kept.supervised.any():
            self._note(record, "nothing_to_learn", f"its first reply begins past --max-length {limit}")
        else:
            self._dataset.examples.append(kept)
            if length > limit:
                self._note(record, "truncated", f"it has {length:,} tokens")

    def _detect_format(self, record: Record) -> Format:
        if self._config.skip_invalid and not self._finder.recognises(record.fields):
            raise InvalidRow(f"the format of its columns ({list_columns(record.fields)}) is not recognised")
        found = self._finder.find(f"{self._dataset.name}, {record.place}", record.fields)
        self._dataset.format = found.name
        return found

    def _warn_of_new_columns(self, record: Record, form: Format) -> None:
        new = [name for name in record.fields if name not in self._seen_columns]
        if new and len(self._dataset.warnings) < MAX_COLUMN_WARNINGS:
            self._seen_columns.update(new)
            if unused := [name for name in new if column_key(name) not in {*form.used_columns, "id", ""}]:
                self._warn(f"{self._dataset.name} was read as {form.name}, without its columns {list_columns(unused)}.")

    def _reject(self, record: Record, problem: str) -> None:
        if not (self._config.skip_invalid and record.skippable):
            columns = f" Columns found: {list_columns(record.fields)}." if record.fields else ""
            raise BadInput(
                "invalid_row",
                f"{self._dataset.name}, {record.place}: {problem}.{columns}",
                "Mend the row, or pass --skip-invalid to go on without such rows."
                if record.skippable
                else "Mend the row; the rows after it cannot be told apart.",
            ) from None
        self._note(record, "invalid", problem)

    def _note(self, record: Record, kind: NoteKind, reason: str) -> None:
        self._dataset.note_counts[kind] += 1
        if self._dataset.note_counts[kind] <= NOTES_PER_KIND:
            self._dataset.notes.append(RowNote(row=record.place, kind=kind, reason=reason))

    def _summarise(self, kind: NoteKind, fate: str) -> None:
        if count := self._dataset.note_counts[kind]:
            places = [note.row for note in self._dataset.notes if note.kind == kind][:NAMED_IN_WARNING]
            more = f" and {count - len(places):,} more" if count > len(places) else ""
            self._warn(f"{self._dataset.name}: {counted(count, 'row')} {fate}: {', '.join(places)}{more}.")

    def _nothing_left(self) -> BadInput:
        name, notes = self._dataset.name, self._dataset.notes
        if not notes:
            return BadInput("no_data", f"{name} has no rows.", "Check that it is the right file.")
        return BadInput(
            "no_data",
            f"{name} has no row to learn from: {counted(self._dataset.note_counts.total(), 'row')} skipped, "
            f"{notes[0].row} because {notes[0].reason}.",
            "Each row needs a reply that begins within --max-length.",
        )

    def _warn(self, message: str) -> None:
        if message not in self._dataset.warnings:
            self._dataset.warnings.append(message)
            self._progress.warn(message)
