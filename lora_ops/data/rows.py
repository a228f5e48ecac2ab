"""Turns the records of data files into rows, and warns about whatever it leaves unused."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from lora_ops.data.earlier_rules import fields_as_read_before
from lora_ops.data.format_finder import ANSWER_KEYS, FormatFinder
from lora_ops.data.formats import MESSAGE_COLUMNS, Content, Format, holds_turns
from lora_ops.data.images import MARK
from lora_ops.data.media import refuse_media_columns, refuse_media_placeholders
from lora_ops.data.message_images import image_prompt, images_of, take_image_column, texts_of, with_column_images
from lora_ops.data.messages import Conversation, as_text
from lora_ops.data.notes import Notes
from lora_ops.data.pairs import Continuation, Pair
from lora_ops.data.records import InvalidRow, Record, column_key, list_names
from lora_ops.data.sources import STDIN, display_name, open_table
from mlkit_core.spelling import flag
from mlkit_core.units import counted

MAX_COLUMN_WARNINGS = 10

KeptColumns = Literal["none", "unused", "all"]
"""A row can keep the values of its unused columns, to carry them over, or of all its columns, for a user's function."""


class Row(NamedTuple):
    """A row holds one chat, preference pair or text from a data file, and says where it came from."""

    file: str
    """Messages call the row's file by this name."""
    place: str
    """A person finds the row by this, such as "line 12". It begins with the file's name if there are several."""
    columns: tuple[str, ...]
    """These are the names of all the row's columns, as the file spells them."""
    content: Content
    is_document: bool = False
    """This is True if the row is a whole file of prose."""
    id: Any = None
    """This is the value of the row's `id` column, if it has one."""
    has_turns: bool = False
    """This is True if the file gives the row's prompt as messages, and not as a string."""
    answer: str = ""
    """This is the right answer to a lone prompt, if the reader was asked for answers and the row has one."""
    fields: Mapping[str, Any] = MappingProxyType({})
    """This has the values of the columns that the reader was asked to keep."""

    @property
    def chats(self) -> list[Conversation]:
        """Return the row's one chat, or the chosen and the rejected chat of a pair. A text has none."""
        return _chats_in(self.content)

    @property
    def images(self) -> list[Any]:
        """Return the images of the row's prompts. Both chats of a pair have the same."""
        return images_of(self.chats[0].messages) if self.chats else []

    @property
    def has_reply(self) -> bool:
        """Return whether the row has a reply that training would learn."""
        return isinstance(self.content, Continuation) or any(any(chat.learned) for chat in self.chats)

    @property
    def is_pair(self) -> bool:
        """Return whether the row has a chosen and a rejected reply."""
        if isinstance(self.content, Continuation):
            return len(self.content.replies) == 2
        return isinstance(self.content, Pair)

    @property
    def where(self) -> str:
        """Return the row's place together with its file's name, even if there is only one file."""
        return self.place if self.place.startswith(self.file) else f"{self.file}, {self.place}"


@dataclass
class _FileState:
    """This holds what is known so far about the file that is being read."""

    name: str
    located: str
    first_format: Format | None = None
    first_place: str = ""
    formats: set[Format] = field(default_factory=set)
    seen_columns: set[str] = field(default_factory=set)
    uncertain_cells: list[str] = field(default_factory=list)


class RowReader:
    """Reads data files as rows.

    A file's first row decides its format. A later row with more columns is read in the format that uses them.
    """

    def __init__(
        self, finder: FormatFinder, encoding: str | None, notes: Notes, earlier_rules: bool, kept_columns: KeptColumns
    ) -> None:
        self.containers: list[str] = []
        """This lists the container of each file that was opened."""
        self.formats: dict[str, None] = {}
        """The keys are the names of the formats that were met, in order."""
        self._finder = finder
        self._encoding = encoding
        self._notes = notes
        self._earlier_rules = earlier_rules
        self._kept_columns = kept_columns
        self._is_for_functions = kept_columns == "all"

    def read(self, files: list[str]) -> Iterator[Row]:
        """Yield the valid rows of the files, in order. An invalid row is reported to the notes, which may raise."""
        is_one_of_several = len(files) > 1
        for located in files:
            file = _FileState(display_name(located), located)
            has_rows = False
            for row in self._read_file(located, file, is_one_of_several):
                has_rows = True
                yield row
            if is_one_of_several and not has_rows:
                self._notes.warn(f"{file.name} has no usable rows.")
            if file.uncertain_cells:
                self._notes.warn(
                    f"{file.name}: {counted(len(file.uncertain_cells), 'cell')} may not have been read as the sheet "
                    f"shows: {list_names(file.uncertain_cells)}. To choose their text, store them as text."
                )

    def _read_file(self, located: str, file: _FileState, is_one_of_several: bool) -> Iterator[Row]:
        with open_table(located, self._encoding, self._finder, self._notes.warn, self._earlier_rules) as table:
            self.containers.append(table.container)
            is_document = table.container == "text"
            for record in table.records:
                if _is_blank(record):
                    if table.container in ("json", "jsonl"):  # In a spreadsheet, a blank row is only spacing.
                        self._notes.warn(f"{file.name} has rows without any value, which are left out.")
                    continue
                full_place = f"{file.name}, {record.place}"
                place = full_place if is_one_of_several else record.place
                try:
                    row = self._read_row(file, record, place)
                except InvalidRow as problem:
                    self._notes.report_invalid(full_place, place, str(problem), list(record.fields), record.skippable)
                    continue
                yield row._replace(is_document=True) if is_document else row

    def _read_row(self, file: _FileState, record: Record, place: str) -> Row:
        """Return the row that a record holds, or raise InvalidRow."""
        if record.problem:
            raise InvalidRow(record.problem)
        fields = record.fields
        if self._earlier_rules:
            fields = fields_as_read_before(fields, self._finder.named_keys)
        row_format = self._format_of(file, record.place, fields)
        unused = {name: value for name, value in fields.items() if not row_format.uses(column_key(name), value)}

        for column, problem in record.broken_cells.items():
            if column not in unused or self._is_for_functions:
                raise InvalidRow(problem)
        images_as_prompt = {} if self._earlier_rules else image_prompt(fields, row_format.columns[0])
        content = row_format.read({**fields, **dict.fromkeys(images_as_prompt, MARK)})
        if not self._earlier_rules:
            unused |= images_as_prompt
            content = _with_images(content, unused, file.located)
        elif isinstance(content, Continuation):
            raise InvalidRow("no column holds its prompt")

        answer = self._take_answer(content, unused)
        is_pair = isinstance(content, Pair)
        self.formats.setdefault("preference" if is_pair else row_format.name)
        if is_pair and row_format.name != "preference":
            self._warn_of_bare_rejected_column(file, fields)
        file.uncertain_cells += [cell for column, cell in record.uncertain_cells.items() if column not in unused]
        has_new_columns = not file.seen_columns.issuperset(fields)
        if has_new_columns:
            self._warn_of_sft_alternative(file, row_format, fields)
            self._warn_of_unused_columns(file, row_format, [name for name in unused if name not in file.seen_columns])
            self._warn_of_context_in_prompt(file, row_format, fields)
            file.seen_columns.update(fields)

        row = Row(file.name, place, tuple(record.fields), content, id=_id_of(record), answer=answer)
        if self._kept_columns == "none":
            return row
        if self._kept_columns == "unused":
            return row._replace(fields=unused)
        prompt = next(value for name, value in fields.items() if column_key(name) == row_format.columns[0])
        return row._replace(fields=fields, has_turns=holds_turns(prompt))

    def _take_answer(self, content: Content, unused: dict[str, Any]) -> str:
        """Return the right answer to a chat that has no reply, if that is wanted, and count its column as used."""
        is_wanted = self._finder.needs_answers or self._is_for_functions
        if not (is_wanted and isinstance(content, Conversation)):
            return ""
        # An evaluation scores a chat's earlier replies if it has any, and not the question at its end.
        has_reply = content.learned[-1] if self._finder.is_for_sampling else any(content.learned)
        if has_reply:
            return ""
        name_of_key = {column_key(name): name for name in unused}
        for name in (name_of_key[key] for key in ANSWER_KEYS if key in name_of_key):
            if not self._finder.needs_answers and isinstance(unused[name], list | dict | bytes):
                continue  # A function may have its own use for such a value, and gets it as a column.
            if answer := as_text(unused.pop(name), name).strip():
                return answer
        return ""

    def _format_of(self, file: _FileState, place: str, fields: dict[str, Any]) -> Format:
        """Return the format in which to read a record, and warn the first time that it differs from the first row's."""
        if file.first_format is None:
            if self._notes.skip_invalid and not self._finder.recognises(fields):
                raise InvalidRow(f"the format of its columns ({list_names(fields)}) is not recognised")
            file.first_format = self._finder.find(f"{file.name}, {place}", fields)
            file.first_place = place
            file.formats.add(file.first_format)
            return file.first_format
        if self._earlier_rules:
            return file.first_format
        row_format = self._finder.fuller_format(file.first_format, fields)
        if row_format not in file.formats:
            file.formats.add(row_format)
            self._notes.warn(
                f"{file.name}: its rows have different columns. {file.first_place} was read from "
                f"{' and '.join(file.first_format.columns)}, and {place} from {' and '.join(row_format.columns)}."
            )
        return row_format

    def _warn_of_bare_rejected_column(self, file: _FileState, fields: dict[str, Any]) -> None:
        """Warn that a `rejected` column without a `chosen` was read as replies, since it may hold a comment instead."""
        column = next((name for name in fields if column_key(name) == "rejected"), None)
        if column and isinstance(fields[column], str):
            self._notes.warn(
                f"{file.name}: the column {column} was read as rejected replies, so the rows are preference pairs. "
                f"If it holds something else, such as a reviewer's notes, use {flag('--objective', 'sft')}."
            )

    def _warn_of_sft_alternative(self, file: _FileState, row_format: Format, fields: dict[str, Any]) -> None:
        """Warn if a preference row also has the columns of an ordinary chat, and say how to train on those."""
        sft_format = self._finder.sft_alternative(row_format, fields)
        if sft_format is None:
            return
        name_of_key = {column_key(name): name for name in fields}
        pair_columns = " and ".join(name_of_key[key] for key in row_format.columns[-2:])
        sft_columns = [name_of_key[key] for key in sft_format.columns]
        # Naming the columns would drop a column of context, such as Alpaca's `input`, from the prompt.
        has_context = any(key in name_of_key for key in sft_format.context_columns)
        if len(sft_columns) == 2 and not has_context:
            prompt_flag = flag("--prompt-column", shlex.quote(sft_columns[0]))
            response_flag = flag("--response-column", shlex.quote(sft_columns[1]))
            advice = f"pass {prompt_flag} {response_flag}"
        else:
            advice = f"remove the columns {pair_columns}"
        self._notes.warn(
            f"{file.name} can be read in two ways: as preference pairs for DPO, from {pair_columns}, or as chats for "
            f"SFT, from {' and '.join(sft_columns)}. It was read as pairs. For SFT on {sft_columns[-1]}, {advice}."
        )

    def _warn_of_unused_columns(self, file: _FileState, row_format: Format, columns: list[str]) -> None:
        if self._is_for_functions:
            # A function sees every column. But it may seem that the model or a metric is given these.
            misleading_keys = ("prompt", *ANSWER_KEYS) if self._finder.needs_answers else ("prompt",)
            for name in columns:
                if column_key(name) in misleading_keys:
                    self._notes.warn(
                        f"{file.name} was read from {' and '.join(row_format.columns)}, "
                        f"so only your functions see its column {name}."
                    )
        elif columns and len(self._notes.warnings) < MAX_COLUMN_WARNINGS:
            self._notes.warn(f"{file.name} was read as {row_format.name}, without its columns {list_names(columns)}.")

    def _warn_of_context_in_prompt(self, file: _FileState, row_format: Format, fields: dict[str, Any]) -> None:
        """Warn if the model is shown a column that may have been meant for a reward alone."""
        prompt_key = row_format.columns[0]
        is_alpaca = prompt_key == "instruction"  # Its `input` is always a part of the prompt.
        if not self._finder.is_for_sampling or is_alpaca or prompt_key in MESSAGE_COLUMNS:
            return
        for name in fields:
            if column_key(name) in row_format.context_columns:
                self._notes.warn(
                    f"{file.name}: the column {name} is added to each prompt. If only a reward should see it, "
                    f"use {flag('--prompt-column', prompt_key)}."
                )


def _with_images(content: Content, unused: dict[str, Any], located: str) -> Content:
    """Give a row's chats their images, and refuse any other media. A column of images is removed from `unused`."""
    chats = _chats_in(content)
    column = take_image_column(unused) if chats else []
    refuse_media_columns(unused)
    if column or any(images_of(chat.messages) for chat in chats):
        data_file = located if located == STDIN or Path(located).is_absolute() else None
        content = content_of([with_column_images(chat, column, data_file) for chat in chats])
    for prompt in _prompts_in(content):
        refuse_media_placeholders(prompt)
    return content


def _chats_in(content: Content) -> list[Conversation]:
    if isinstance(content, Conversation):
        return [content]
    if isinstance(content, Pair):
        return [content.chosen, content.rejected]
    return []


def content_of(chats: list[Conversation]) -> Conversation | Pair:
    """Return the content of a row that has this one chat, or this chosen and this rejected chat."""
    return chats[0] if len(chats) == 1 else Pair(*chats)


def _is_blank(record: Record) -> bool:
    if record.problem or record.broken_cells:
        return False
    return all(value in (None, "") for value in record.fields.values())


def _id_of(record: Record) -> Any:
    for name, value in record.fields.items():
        if column_key(name) == "id":
            return value
    return None


def _prompts_in(content: Content) -> list[str]:
    """Return the texts that the user says in a row."""
    if isinstance(content, str):
        return []
    if isinstance(content, Continuation):
        return [content.prompt]
    chat = content.chosen if isinstance(content, Pair) else content
    return [text for message in chat.messages if message["role"] == "user" for text in texts_of(message)]
