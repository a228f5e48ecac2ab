"""Turns a reply's tokens into text as they are generated, at the same cost for each however long the reply is."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INCOMPLETE_CHARACTER = "\ufffd"
"""A tokenizer decodes the first bytes of a character to this until the rest of them have been generated."""
_MAX_CHARACTER_TOKENS = 4
_RECENT_CHARACTERS = 200
"""A tool call's opening is looked for this far back in the text that has been given out."""


class IncrementalDecoder:
    """Decodes only the latest few tokens. A token's text depends on those before it, as in whether it has a space."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", after: Sequence[int] = ()) -> None:
        """Start a text of its own, or one that continues the tokens `after`."""
        self._tokenizer = tokenizer
        self._context = list(after[-_MAX_CHARACTER_TOKENS:])
        """These are the tokens whose text was given out last."""
        self._unread: list[int] = []

    def add(self, token_id: int) -> str:
        """Return the text that this token completes, which is empty within a character."""
        self._unread.append(token_id)
        count = len(self._unread)
        text = self._tokenizer.decode(self._context + self._unread)
        if text.endswith(_INCOMPLETE_CHARACTER):
            # Bytes that are not valid UTF-8 look incomplete for ever, so the older ones are not waited for.
            if count < 4 * _MAX_CHARACTER_TOKENS:
                return ""
            count -= _MAX_CHARACTER_TOKENS
            older_text = self._tokenizer.decode(self._context + self._unread[:count])
            if not text.startswith(older_text):
                return ""
            text = older_text
        known_length = len(self._tokenizer.decode(self._context))
        self._context = self._unread[:count]
        self._unread = self._unread[count:]
        return str(text[known_length:])

    def finish(self) -> str:
        """Return the text of the tokens that still wait for the rest of their character."""
        known_length = len(self._tokenizer.decode(self._context))
        return str(self._tokenizer.decode(self._context + self._unread)[known_length:])


class StreamedMarkup(NamedTuple):
    """Holds what a stream must know of a chat template's markup."""

    reasoning_opening: str
    reasoning_closing: str
    call_opening: re.Pattern[str] | None
    """This is None if tool calls are not looked for."""
    held_back: Sequence[str]
    """Text that may turn out to be the start of one of these is not given out yet."""
    remove: Callable[[str], str]
    """This returns a text without its markup and its special tokens."""


class ReplyStream:
    """Gives out the part of a growing reply that is sure to be text, and not reasoning, a tool call or markup."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", markup: StreamedMarkup, is_reasoning: bool) -> None:
        self._decoder = IncrementalDecoder(tokenizer)
        self._markup = markup
        self._phase: Literal["start", "reasoning", "after reasoning", "text", "calls"]
        self._phase = "reasoning" if is_reasoning else "start"
        self._pending = ""
        self._recent = ""
        self._new_reasoning = ""
        self._has_reasoned = False

    def add(self, token_id: int) -> str:
        """Take the next token, and return the text that has become final with it."""
        if self._phase == "calls":
            return ""
        self._pending += self._decoder.add(token_id)
        self._read_reasoning()
        return self._take_text() if self._phase == "text" else ""

    def take_reasoning(self) -> str:
        """Return the reasoning that has become final since the last call."""
        reasoning = self._new_reasoning
        self._new_reasoning = ""
        return reasoning

    def _read_reasoning(self) -> None:
        """Move on through the phases that come before the text, as far as the pending characters decide them."""
        opening = self._markup.reasoning_opening
        closing = self._markup.reasoning_closing
        if self._phase == "start" and not opening.startswith(self._pending.lstrip()):
            self._phase = "reasoning" if self._pending.lstrip().startswith(opening) else "text"
        if self._phase == "reasoning":
            reasoning, is_closed, rest = self._pending.partition(closing)
            if is_closed:
                self._add_reasoning(reasoning.rstrip())
                self._pending = rest
                self._phase = "after reasoning"
            elif self._has_reasoned or not opening.startswith(reasoning.lstrip()):
                final = reasoning[: len(reasoning) - _overlap(reasoning, closing)].rstrip()
                if self._add_reasoning(final):
                    self._pending = reasoning[len(final) :]
        if self._phase == "after reasoning":
            self._pending = self._pending.lstrip()
            if self._pending:
                self._phase = "text"

    def _add_reasoning(self, text: str) -> bool:
        """Add to the reasoning, which begins after its opening and any white space. Return whether it has begun."""
        if not self._has_reasoned:
            text = text.lstrip().removeprefix(self._markup.reasoning_opening).lstrip()
            self._has_reasoned = bool(text)
        self._new_reasoning += text
        return self._has_reasoned

    def _take_text(self) -> str:
        markup = self._markup
        text = self._pending
        if markup.call_opening and (call := markup.call_opening.search(self._recent + text)):
            self._phase = "calls"
            text = text[: max(0, call.start() - len(self._recent))]
        text = text[: len(text) - max(_overlap(text, each) for each in markup.held_back)]
        if markup.call_opening:  # The white space before a call is not part of the text.
            text = text.rstrip()
        self._pending = self._pending[len(text) :]
        self._recent = (self._recent + text)[-_RECENT_CHARACTERS:]
        return markup.remove(text)


def _overlap(text: str, markup: str) -> int:
    """Return the length of the longest start of `markup` that `text` ends with."""
    return max(length for length in range(len(markup) + 1) if text.endswith(markup[:length]))
