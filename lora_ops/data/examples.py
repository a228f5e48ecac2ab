"""Turns a conversation into token ids and a loss mask.

The ids are those of the whole rendered conversation. To find a reply in it, the conversation is rendered again with a
marker in the reply's place: what differs is the reply. That needs no generation tags, and it holds for templates that
render earlier turns differently from the last one.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_ops.data.messages import Conversation, Message
from lora_ops.data.records import InvalidRow
from lora_ops.data.template import ChatTemplate

_MARKER = "\ue000mlkit-reply\ue001"


@dataclass(frozen=True, slots=True)
class Example:
    place: str
    token_ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    """Which tokens are to be predicted. Never the first."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.supervised))

    def cut(self, length: int) -> "Example":
        return Example(self.place, self.token_ids[:length].copy(), self.supervised[:length].copy())


def count_tokens(rows: Iterable[Example]) -> int:
    return sum(map(len, rows))


def count_supervised(rows: Iterable[Example]) -> int:
    return sum(row.supervised_tokens for row in rows)


class Encoder:
    def __init__(self, tokenizer: Any, warn: Callable[[str], None], now: datetime | None = None) -> None:
        self.stop_token_ids: set[int] = set()
        """The tokens that ended a final reply, which generation should stop on."""
        self._tokenizer = tokenizer
        self._warn = warn
        self._template = ChatTemplate(tokenizer, warn, now)
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | set(tokenizer.all_special_tokens)
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")

    def encode(self, place: str, row: Conversation | str) -> Example:
        ids, supervised = self._encode_text(row) if isinstance(row, str) else self._encode_conversation(row)
        supervised[:1] = False
        return Example(place, np.array(ids, dtype=np.int32), supervised)

    def _encode_text(self, text: str) -> tuple[list[int], NDArray[np.bool_]]:
        bos, eos = self._tokenizer.bos_token, self._tokenizer.eos_token_id
        ids = self._tokenize(text, add_special_tokens=not (bos and text.startswith(bos))).ids if text.strip() else []
        if ids and eos is not None and ids[-1] != eos:
            ids.append(eos)
        return ids, np.ones(len(ids), dtype=np.bool_)

    def _encode_conversation(self, conversation: Conversation) -> tuple[list[int], NDArray[np.bool_]]:
        if not any(conversation.learned):
            return [], np.zeros(0, dtype=np.bool_)
        conversation = self._template.fit(conversation)
        text = self._template.render(conversation.messages, conversation.tools)
        encoding = self._tokenize(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        supervised = np.zeros(len(ids), dtype=np.bool_)
        for turn in np.flatnonzero(conversation.learned):
            start, end = self._find_reply(conversation, int(turn), text)
            stop = self._special.search(text, end)
            if stop and not text[end : stop.start()].strip():
                if turn == len(conversation.messages) - 1:
                    self.stop_token_ids.add(self._tokenizer.convert_tokens_to_ids(stop[0]))
                end = stop.end()
            else:
                self._warn("The chat template ends some replies with no stop token, so they teach no stopping.")
            first = bisect_right(offsets, start, key=lambda span: span[1])
            supervised[first : bisect_left(offsets, end, key=lambda span: span[0])] = True
        return ids, supervised

    def _find_reply(self, conversation: Conversation, turn: int, text: str) -> tuple[int, int]:
        """Where the reply's own characters start and end in `text`, before its stop token."""
        messages, tools = conversation.messages, conversation.tools
        stand_in = [*messages[:turn], {"role": "assistant", "content": _MARKER}, *messages[turn + 1 :]]
        try:
            marked, whole = self._template.render(stand_in, tools), True
        except InvalidRow:  # some templates refuse a tool result once its call is gone
            marked, whole = self._template.render(stand_in[: turn + 1], tools), False
        if marked.count(_MARKER) != 1:
            raise InvalidRow(f"the model's chat template does not show message {turn + 1} exactly once")
        before, after = marked.split(_MARKER)

        start = _common_prefix(before, text)
        if start < len(before):
            # Reasoning or a tool call opens the reply differently; the model's part begins where its prompt ends.
            prompt = self._template.render(messages[:turn], tools, prompt_reply=True)
            start = min(start, _common_prefix(prompt, text))
        # Others show a tool result only as part of its call.
        whole = whole and all(_quotes(after, each) for each in messages[turn + 1 : turn + 2] if each["role"] == "tool")
        if whole and text.endswith(after):
            return start, max(start, len(text) - len(after))
        return start, self._end_of_changed_reply(conversation, turn, text, start)

    def _end_of_changed_reply(self, conversation: Conversation, turn: int, text: str, start: int) -> int:
        """Where what follows a reply depends on it, the reply ends at the stop token that it has as the last turn."""
        alone = self._template.render(conversation.messages[: turn + 1], conversation.tools)
        shared = _common_prefix(alone, text)
        stops = [match.start() for match in self._special.finditer(text, start) if match.start() < shared]
        if not stops:
            raise InvalidRow(f"the end of message {turn + 1} cannot be told in the model's chat template")
        return stops[-1]

    def _tokenize(self, text: str, add_special_tokens: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRow("the text holds half of a surrogate pair, as when an emoji is cut in two") from None
        return self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).encodings[0]


def _quotes(text: str, message: Message) -> bool:
    """Whether `text` holds the message, going by its longest word, which no escaping alters."""
    return max(re.findall(r"[A-Za-z0-9]+", message["content"]), key=len, default="") in text


def _common_prefix(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return bisect_left(range(len(first)), True, key=lambda index: not second.startswith(first[: index + 1]))
