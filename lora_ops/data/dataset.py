"""Loads data files as examples."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from lora_ops.choices import Thinking
from lora_ops.data.encoder import ChatEncoder, RenderedChat, encode_texts, text_sequences
from lora_ops.data.examples import Example, TokenSequence, sequences_of
from lora_ops.data.folders import data_files
from lora_ops.data.formats import FormatFinder
from lora_ops.data.limits import DEFAULT_MAX_LENGTH
from lora_ops.data.messages import Conversation, one_turn, split_reasoning
from lora_ops.data.notes import Notes
from lora_ops.data.records import InvalidRow, list_columns
from lora_ops.data.rows import Row, RowReader
from lora_ops.data.sources import as_list, display_name
from lora_ops.data.template import ChatTemplate, features_of
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress

ROWS_AT_ONCE = 256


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
    split_text: bool = False
    max_rows: int | None = None
    seed: int = 0
    system: str | None = None
    thinking: Thinking = "auto"
    now: datetime | None = None
    """The time that chat templates are given."""


@dataclass(kw_only=True)
class Dataset:
    max_length: int
    notes: Notes
    container: str = ""
    format: str = ""
    thinking: Thinking = "auto"
    """Still auto if there are no chats."""
    examples: list[Example] = field(default_factory=list)
    stop_token_ids: set[int] = field(default_factory=set)
    duplicates: int = 0
    is_plain: bool = True
    """Whether the rows are only texts and turns of text, which the template renders as they come."""
    marked_bad: list[int] = field(default_factory=list)
    """For each row that flags leave with nothing to learn, apart from `weight`: the number of examples before it."""

    def supervised_special_ids(self, tokenizer: Any) -> set[int]:
        supervised = np.concatenate([each.token_ids[each.supervised] for each in sequences_of(self.examples)])
        return set(np.flatnonzero(np.bincount(supervised)).tolist()) & set(tokenizer.added_tokens_decoder)

    def counts(self) -> dict[str, Any]:
        """The fields of `results.DataCounts`."""
        counts = self.notes.counts
        return {
            "skipped_rows": counts["invalid"] + counts["nothing_to_learn"],
            "truncated_rows": counts["truncated"],
            "duplicate_rows": self.duplicates,
            "thinking": None if self.thinking == "auto" else self.thinking,
            "warnings": self.notes.warnings,
        }


def load_dataset(located: str | Sequence[str], config: DataConfig, tokenizer: Any, progress: Progress) -> Dataset:
    """The tokenizer is left with the chat template that was used."""
    sources = as_list(located)
    notes = Notes(" + ".join(map(display_name, sources)), config.skip_invalid, progress)
    dataset = Dataset(max_length=_max_length(config.max_length, config.max_positions), notes=notes)
    finder = FormatFinder(config.prompt_column, config.response_column, config.trained_columns)
    reader = RowReader(finder, config.encoding, notes)
    rows = list(reader.read(data_files(sources, notes.warn)))
    dataset.container, dataset.format = ("+".join(dict.fromkeys(each)) for each in (reader.containers, reader.formats))
    if config.max_rows and len(rows) > config.max_rows:
        progress.note(f"Using a sample of {config.max_rows:,} of the {len(rows):,} rows")
        generator = random.Random(config.seed)  # only random() keeps its stream from one Python to the next
        chosen = sorted(range(len(rows)), key=lambda _: generator.random())[: config.max_rows]
        rows = [rows[index] for index in sorted(chosen)]
    _Tokenizing(dataset, config, tokenizer, rows).run()
    return dataset


def _max_length(wanted: int | None, limit: int | None) -> int:
    if wanted and limit and wanted > limit:
        message = f"--max-length is {wanted:,}, and the model takes at most {limit:,} tokens."
        raise BadInput("invalid_argument", message, f"Use --max-length {limit} or less.")
    return wanted or min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)


class _Tokenizing:
    def __init__(self, dataset: Dataset, config: DataConfig, tokenizer: Any, rows: list[Row]) -> None:
        self._dataset, self._notes, self._config, self._tokenizer = dataset, dataset.notes, config, tokenizer
        self._rows = [self._with_system(row, config.system) for row in rows] if config.system else rows
        self._chats = [row.content for row in self._rows if isinstance(row.content, Conversation)]
        self._seen: set[int] = set()

    def run(self) -> None:
        dataset, notes = self._dataset, self._notes
        if unread := sorted({key for chat in self._chats for key in chat.unread_keys}):
            notes.warn(f"{notes.name}: these keys of its messages were not used: {list_columns(unread)}.")
        for start in range(0, len(self._rows), ROWS_AT_ONCE):
            self._add_rows(self._rows[start : start + ROWS_AT_ONCE])
        if not dataset.examples:
            raise notes.nothing_left()
        if self._chats:
            dataset.stop_token_ids = self._encoder.stop_token_ids
            dataset.is_plain &= self._encoder.replies.continue_each_other and all(each.is_plain for each in self._chats)
        splitting = "" if self._chats else " (--split-text trains on all of their text)"
        notes.summarize(
            {
                "invalid": "skipped as invalid",
                "nothing_to_learn": "skipped with nothing to learn",
                "truncated": f"cut to {dataset.max_length:,} tokens{splitting}",
            }
        )

    @cached_property
    def _encoder(self) -> ChatEncoder:
        replies = (each for chat in self._chats for each in chat.messages if each["role"] == "assistant")
        thinking = self._config.thinking
        if thinking == "auto":
            thinking = "on" if any(split_reasoning(reply)[0] for reply in replies) else "off"
        features = set().union(*map(features_of, self._chats)) - ({"reasoning"} if thinking == "off" else set())
        template = ChatTemplate(self._tokenizer, features, self._notes.warn, thinking == "on", self._config.now)
        template.install()
        self._dataset.thinking = thinking
        self._dataset.is_plain &= not template.is_extended
        return ChatEncoder(self._tokenizer, template, self._dataset.max_length, self._notes.warn)

    def _with_system(self, row: Row, system: str) -> Row:
        if isinstance(row.content, str):
            self._notes.warn("Plain text has no system prompt, so --system was not used for it.")
        elif "system" in features_of(row.content):
            self._notes.remark(row.place, "with a system prompt of their own, which --system does not replace")
        else:
            return row._replace(content=one_turn("system", system) + row.content)
        return row

    def _add_rows(self, rows: list[Row]) -> None:
        usable = [(row, rendered) for row in rows if (rendered := self._render(row)) is not None]
        chats = [rendered for _, rendered in usable if isinstance(rendered, RenderedChat)]
        encoded_chats = iter(self._encoder.encode(chats) if chats else ())
        encoded_texts = encode_texts(self._tokenizer, [text for _, text in usable if isinstance(text, str)])
        for row, rendered in usable:
            if isinstance(rendered, str):
                self._add_text(row, next(encoded_texts) if rendered.strip() else next(encoded_texts)[:0])
            else:
                self._add_chat(row, rendered, next(encoded_chats))

    def _render(self, row: Row) -> RenderedChat | str | None:
        try:
            rendered = row.content if isinstance(row.content, str) else self._encoder.render(row.content)
            "".join([rendered] if isinstance(rendered, str) else [each.text for each in rendered.branches]).encode()
        except (InvalidRow, UnicodeEncodeError) as error:
            half = "the text holds half of a surrogate pair, as when an emoji is cut in two"
            problem = str(error) if isinstance(error, InvalidRow) else half
            self._notes.reject(row.where, row.place, problem, list(row.columns))
            return None
        return rendered

    def _add_text(self, row: Row, ids: list[int]) -> None:
        pieces = list(text_sequences(ids, self._dataset.max_length, self._tokenizer.bos_token_id))
        if not pieces:
            self._notes.add(row.place, "nothing_to_learn", "it has no text")
        elif len(pieces) > 1 and (row.is_document or self._config.split_text):
            for number, piece in enumerate(pieces, start=1):
                self._add(f"{row.place} (part {number})", [piece], piece.token_ids.tobytes())
        else:
            self._add(row.place, pieces[:1], pieces[0].token_ids.tobytes())
            if len(pieces) > 1:
                self._notes.add(row.place, "truncated", f"it has {len(ids):,} tokens")

    def _add_chat(self, row: Row, rendered: RenderedChat, sequences: list[TokenSequence]) -> None:
        chat, limit = row.content, self._dataset.max_length
        assert isinstance(chat, Conversation)
        if kept := [cut for each in sequences if (cut := each.truncated(limit)).supervised.any()]:
            self._add(row.place, kept, _prompt_of(chat))
            if (longest := max(map(len, sequences))) > limit or rendered.is_cut_short:
                length = f"more than {limit:,}" if rendered.is_cut_short else f"{longest:,}"
                self._notes.add(row.place, "truncated", f"it has {length} tokens")
            for remark in _remarks_on(rendered):
                self._notes.remark(row.place, remark)
        elif sequences:
            self._notes.add(row.place, "nothing_to_learn", f"its first reply begins past --max-length {limit}")
        elif chat.flags:
            self._notes.add(row.place, "nothing_to_learn", f"{min(chat.flags)} marks it as not to be learned")
            if chat.flags != {"weight"}:
                self._dataset.marked_bad.append(len(self._dataset.examples))
        else:
            self._notes.add(row.place, "nothing_to_learn", "it has no reply, or an empty one")

    def _add(self, place: str, sequences: list[TokenSequence], prompt: bytes) -> None:
        key = hash(tuple((each.token_ids.tobytes(), each.supervised.tobytes()) for each in sequences))
        if key in self._seen:
            self._dataset.duplicates += 1
            self._notes.remark(place, "kept as duplicates of earlier ones")
        self._seen.add(key)
        self._dataset.examples.append(Example(place, tuple(sequences), hashlib.sha256(prompt).hexdigest()[:16]))


def _prompt_of(chat: Conversation) -> bytes:
    """All that is not the assistant's, whatever its spacing."""
    asked = " \0 ".join(message["content"] for message in chat.messages if message["role"] != "assistant")
    return " ".join(asked.split()).encode(errors="replace")


def _remarks_on(chat: RenderedChat) -> Iterator[str]:
    yield from (f"in which the chat template leaves out or alters {part}" for part in sorted(chat.lost))
    if chat.special_tokens:
        yield f"whose text spells {chat.special_tokens[0]}, which becomes that special token"
