"""Turns a dataset's rows into examples, and notes each row that is skipped or truncated."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.encoder import ChatEncoder, RenderedChat
from lora_ops.chat.images import with_image_ids
from lora_ops.chat.plain_text import TextEncoder, text_sequences
from lora_ops.chat.row_template import RowTemplate
from lora_ops.data.examples import Example, TokenSequence, prompt_key_of
from lora_ops.data.pairs import Continuation
from lora_ops.data.records import InvalidRow, list_names, require_valid_unicode
from lora_ops.data.rows import Row
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ROWS_PER_BATCH = 256

_RowText = str | Continuation | list[RenderedChat]
"""This is a row as text that is ready to be tokenized: plain text, a prompt with its replies, or rendered chats."""
_Sides = list[list[TokenSequence]]
"""These are a row's sequences, by side. A chat has one side, and a pair has the chosen and the rejected side."""


class Tokenizing:
    """Tokenizes the rows of one dataset. `run` fills in the dataset's examples, stop tokens and notes."""

    def __init__(self, dataset: TokenizedDataset, config: DataConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._dataset = dataset
        self._notes = dataset.notes
        self._config = config
        self._tokenizer = tokenizer
        self._rows = dataset.rows
        self._chats = [chat for row in self._rows for chat in row.chats]
        self._row_template = RowTemplate(dataset, config, tokenizer)
        self._text_encoder = TextEncoder(tokenizer, self._row_template.markup)
        self._uses_template = False
        self._example_hashes: set[int] = set()

    def run(self) -> None:
        """Tokenize all the rows. Raise BadInput if none is left, or if one is invalid and may not be skipped."""
        dataset = self._dataset
        self._warn_of_unread_keys()
        for start in range(0, len(self._rows), ROWS_PER_BATCH):
            self._add_rows(self._rows[start : start + ROWS_PER_BATCH])
        if not dataset.examples:
            raise self._notes.no_rows_error()

        dataset.stop_token_ids = set(self._text_encoder.stop_token_ids)
        if self._uses_template:
            dataset.stop_token_ids |= self._chat_encoder.stop_token_ids
            dataset.is_plain &= self._chats_are_plain()
        self._summarize_notes()

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        """Return the encoder for chats. It is made on first use, so that plain text leaves the template alone."""
        template = self._row_template.template
        self._uses_template = True
        return ChatEncoder(self._tokenizer, template, self._dataset.max_length, self._notes.warn)

    def _chats_are_plain(self) -> bool:
        """Return whether the chats are only text, which the model's own template renders as one sequence each."""
        return (
            self._chat_encoder.reply_renderer.plain_chat_is_one_sequence
            and not self._row_template.template.is_extended
            and all(chat.is_plain for chat in self._chats)
        )

    def _warn_of_unread_keys(self) -> None:
        unread_keys = sorted({key for chat in self._chats for key in chat.unread_keys})
        if unread_keys:
            self._notes.warn(
                f"{self._notes.name}: these keys of its messages were not used: {list_names(unread_keys)}."
            )

    def _summarize_notes(self) -> None:
        truncated = f"cut to {self._dataset.max_length:,} tokens"
        if all(isinstance(row.content, str) for row in self._rows):
            truncated += f" ({flag('--split-text')} trains on all of their text)"
        self._notes.summarize(
            {
                "invalid": "skipped as invalid",
                "nothing_to_learn": "skipped with nothing to learn",
                "truncated": truncated,
            }
        )

    def _add_rows(self, rows: list[Row]) -> None:
        """Add the examples of a batch of rows, in order. Its chats are tokenized together, and so are its texts."""
        valid_rows = []
        for row in rows:
            try:
                valid_rows.append((row, self._text_of(row)))
            except InvalidRow as problem:
                self._notes.report_invalid(row.where, row.place, str(problem), list(row.columns))

        chats = [chat for _, text in valid_rows if isinstance(text, list) for chat in text]
        plain_texts = [text for _, text in valid_rows if isinstance(text, str)]
        encoded_chats = iter(self._chat_encoder.encode(chats) if chats else ())
        encoded_texts = self._text_encoder.encode_texts(plain_texts)
        for row, text in valid_rows:
            if isinstance(text, str):
                ids = next(encoded_texts)
                self._add_plain_text(row, ids if text.strip() else [])
            elif isinstance(text, Continuation):
                self._add_replies(row, self._text_encoder.encode_continuation(text), rendered_chats=[])
            else:
                self._add_chats(row, text, [next(encoded_chats) for _ in text])

    def _add_chats(self, row: Row, chats: list[RenderedChat], sides: _Sides) -> None:
        try:
            sides = [_with_images(side, chat) for side, chat in zip(sides, chats, strict=True)]
        except InvalidRow as problem:
            self._notes.report_invalid(row.where, row.place, str(problem), [])
        else:
            self._add_replies(row, sides, rendered_chats=chats)

    def _text_of(self, row: Row) -> _RowText:
        """Return the text to tokenize for a row, rendering its chats unless they are already rendered."""
        if continuation := self._row_template.continuation(row):
            require_valid_unicode(continuation.prompt + "".join(continuation.replies))
            return continuation
        if isinstance(row.content, str):
            require_valid_unicode(row.content)
            return row.content
        chats = [self._chat_encoder.render(chat) for chat in self._row_template.chats(row)]
        require_valid_unicode("".join(branch.text for chat in chats for branch in chat.branches))
        return chats

    def _add_plain_text(self, row: Row, ids: list[int]) -> None:
        """Add a text as one example, which may be truncated, or as an example for each of its pieces."""
        pieces = list(text_sequences(ids, self._dataset.max_length, self._tokenizer.bos_token_id))
        is_too_long = len(pieces) > 1
        if not pieces:
            self._notes.add(row.place, "nothing_to_learn", "it has no text")
        elif is_too_long and (row.is_document or self._config.split_text):
            for number, piece in enumerate(pieces, start=1):
                self._add_example(f"{row.place} (part {number})", [piece], prompt=piece.token_ids.tobytes())
        else:
            self._add_example(row.place, pieces[:1], prompt=pieces[0].token_ids.tobytes())
            if is_too_long:
                self._notes.add(row.place, "truncated", f"it has {len(ids):,} tokens")

    def _add_replies(self, row: Row, sides: _Sides, rendered_chats: list[RenderedChat]) -> None:
        """Add a chat or a pair as one example. `rendered_chats` is empty if no template was applied."""
        max_length = self._dataset.max_length
        truncated_sides = [_truncate(side, max_length) for side in sides]
        if not sides or not all(sides):
            self._skip_row_without_reply(row)
            return
        if reason := _reason_to_skip(sides, truncated_sides, max_length):
            self._notes.add(row.place, "nothing_to_learn", reason)
            return

        is_pair = len(sides) == 2
        rejected_sequences = len(truncated_sides[1]) if is_pair else 0
        self._add_example(row.place, list(chain(*truncated_sides)), _normalized_prompt(row), rejected_sequences)

        longest = max(len(sequence) for sequence in chain(*sides))
        if any(chat.is_cut_short for chat in rendered_chats):
            self._notes.add(row.place, "truncated", f"it has more than {max_length:,} tokens")
        elif longest > max_length:
            self._notes.add(row.place, "truncated", f"it has {longest:,} tokens")
        for chat in rendered_chats:
            for remark in _remarks_on(chat):
                self._notes.remark(row.place, remark)

    def _skip_row_without_reply(self, row: Row) -> None:
        """Note a row whose reply is missing, empty, or excluded by a key such as `weight` or `label`."""
        exclusion_keys = row.chats[0].exclusion_keys if row.chats else frozenset()
        if exclusion_keys - {"weight"}:
            self._dataset.marked_bad.append(len(self._dataset.examples))
        if exclusion_keys:
            reason = f"{min(exclusion_keys)} marks it as not to be learned"
        else:
            reason = "it has no reply, or an empty one"
        self._notes.add(row.place, "nothing_to_learn", reason)

    def _add_example(
        self, place: str, sequences: list[TokenSequence], prompt: bytes, rejected_sequences: int = 0
    ) -> None:
        """Append an example, and count it if it is a duplicate. `prompt` is hashed to make its prompt key."""
        example_hash = hash(_as_bytes(sequences))
        if example_hash in self._example_hashes:
            self._dataset.duplicates += 1
            self._notes.remark(place, "kept as duplicates of earlier ones")
        self._example_hashes.add(example_hash)
        self._dataset.examples.append(Example(place, tuple(sequences), prompt_key_of(prompt), rejected_sequences))


def _with_images(sequences: list[TokenSequence], chat: RenderedChat) -> list[TokenSequence]:
    if not chat.images:
        return sequences
    return [replace(each, token_ids=with_image_ids(each.token_ids, chat.images)) for each in sequences]


def _truncate(sequences: list[TokenSequence], max_length: int) -> list[TokenSequence]:
    """Cut the sequences to `max_length`, and drop those that then have no supervised token."""
    truncated = (sequence.truncated(max_length) for sequence in sequences)
    return [sequence for sequence in truncated if sequence.supervised.any()]


def _reason_to_skip(sides: _Sides, truncated_sides: _Sides, max_length: int) -> str | None:
    """Return why a row that has replies would teach nothing, or None if it can be trained on."""
    if not all(truncated_sides):
        return f"its first reply begins past {flag('--max-length', max_length)}"
    if not _is_equal_pair(truncated_sides):
        return None
    if _is_equal_pair(sides):
        return "its two replies are equal"
    return f"its two replies are equal within {flag('--max-length', max_length)}"


def _is_equal_pair(sides: _Sides) -> bool:
    return len(sides) == 2 and _as_bytes(sides[0]) == _as_bytes(sides[1])


def _as_bytes(sequences: list[TokenSequence]) -> tuple[bytes, ...]:
    """Return the tokens and loss masks in a form that can be compared and hashed."""
    return tuple(sequence.token_ids.tobytes() + sequence.supervised.tobytes() for sequence in sequences)


def _normalized_prompt(row: Row) -> bytes:
    """Return the row's images and all its text that is not the assistant's, with each run of whitespace one space."""
    if isinstance(row.content, Continuation):
        text = row.content.prompt
    else:
        text = " \0 ".join(message["content"] for message in row.chats[0].messages if message["role"] != "assistant")
    return " ".join([*text.split(), *(image.digest for image in row.images)]).encode(errors="replace")


def _remarks_on(chat: RenderedChat) -> Iterator[str]:
    for part in sorted(chat.lost_parts):
        yield f"in which the chat template leaves out or alters {part}"
    if chat.special_tokens:
        yield f"whose text spells {chat.special_tokens[0]}, which becomes that special token"
