"""Turns chats into token sequences with loss masks. Chats are rendered one by one, and tokenized many at a time.

The replies of a chat go into one text for as long as each prompt continues the text before it. Where the template
rewrites history, as Qwen3's does when it hides earlier reasoning, a new text begins. Each such text is a *branch*, and
usually becomes one sequence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from lora_ops.chat.replies import RenderedTurn, ReplyRenderer
from lora_ops.chat.template import ChatTemplate
from lora_ops.data.examples import TokenSequence
from lora_ops.data.images import Image
from lora_ops.data.message_images import images_of, texts_of
from lora_ops.data.messages import Conversation, Message, split_reasoning
from lora_ops.data.records import Warn

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase

CHARACTERS_PER_TOKEN = 4
"""This rough guess decides only when a prompt is long enough for its tokens to be worth counting."""


class _ReplySpan(NamedTuple):
    """A span gives the offsets of one reply, in characters, within its branch's text."""

    tail_start: int
    """The prompt's last special token begins here, or this is 0 if it has none.

    The text from here to `start` is the prompt's *tail*. Its tokens depend on nothing before it.
    """
    start: int
    end: int
    stop: str
    """This token ends the reply."""


@dataclass
class _Branch:
    """A branch is a text in which each reply's prompt is all the text before that reply."""

    text: str = ""
    spans: list[_ReplySpan] = field(default_factory=list)

    def prompt_tail(self, span: _ReplySpan) -> str:
        return self.text[span.tail_start : span.start]


@dataclass
class RenderedChat:
    """This is a chat as text that is ready to be tokenized, with what the user should be told about it."""

    branches: list[_Branch] = field(default_factory=list)
    is_cut_short: bool = False
    """This is True if replies were left out because their prompts alone pass the maximum length."""
    lost_parts: set[str] = field(default_factory=set)
    """These describe the kinds of text that the template did not show, such as "a tool call"."""
    special_tokens: list[str] = field(default_factory=list)
    """The messages' own text spells these special tokens."""
    images: list[Image] = field(default_factory=list)


class ChatEncoder:
    """Encodes chats in two steps: `render` makes the text of one, and `encode` tokenizes a batch of those."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: ChatTemplate, max_length: int, warn: Warn
    ) -> None:
        self.reply_renderer = ReplyRenderer(template, tokenizer, warn)
        self._special_token_pattern = self.reply_renderer.special_token_pattern
        self._tokenizer = tokenizer
        self._template = template
        self._max_length = max_length
        self._stop_tokens: set[str] = set()

    @property
    def stop_token_ids(self) -> set[int]:
        """Return the ids of the tokens that have ended a reply so far, which generation should stop on."""
        return {self._tokenizer.convert_tokens_to_ids(stop) for stop in self._stop_tokens if stop}

    def render(self, chat: Conversation) -> RenderedChat:
        """Render a chat's learned replies into branches. Raise InvalidRow if the template refuses the chat."""
        all_content = "\0".join(text for message in chat.messages for text in texts_of(message))
        special_tokens = self._special_token_pattern.findall(all_content)
        rendered = RenderedChat(special_tokens=special_tokens, images=images_of(chat.messages))
        chat = self._template.fit(chat)

        # Each turn renders all that comes before it, so a long chat is abandoned once its prompts no longer fit.
        next_check_characters = CHARACTERS_PER_TOKEN * self._max_length
        last_index = 0
        last_turn = None
        for index, turn in self.reply_renderer.learned_turns(chat):
            if last_turn and len(turn.prompt) > next_check_characters:
                if self._count_tokens(turn.prompt) >= self._max_length:
                    rendered.is_cut_short = True
                    break
                next_check_characters = len(turn.prompt) * 5 // 4
            self._add_turn(rendered.branches, turn)
            rendered.lost_parts.update(_lost_from_reply(chat.messages[index], turn.reply))
            last_index = index
            last_turn = turn

        if last_turn:
            rendered.lost_parts.update(_lost_from_prompt(chat.messages[:last_index], last_turn.prompt))
            self._extend_last_branch(rendered, chat, last_index, last_turn)
        return rendered

    def encode(self, chats: Sequence[RenderedChat]) -> list[list[TokenSequence]]:
        """Return the sequences of each chat, with one call of the tokenizer for all. Images are still placeholders."""
        branches = [branch for chat in chats for branch in chat.branches]
        tails = list({branch.prompt_tail(span) for branch in branches for span in branch.spans})
        encodings = iter(tokenize(self._tokenizer, tails + [branch.text for branch in branches]))
        ids_of_tail = {tail: next(encodings).ids for tail in tails}

        sequences_by_chat = []
        for chat in chats:
            sequences: list[TokenSequence] = []
            for branch in chat.branches:
                sequences.extend(self._sequences_of(branch, next(encodings), ids_of_tail))
            sequences_by_chat.append(sequences)
        return sequences_by_chat

    def _count_tokens(self, text: str) -> int:
        return len(tokenize(self._tokenizer, [text])[0])

    def _add_turn(self, branches: list[_Branch], turn: RenderedTurn) -> None:
        """Add a turn to the last branch if its prompt continues that branch's text, and otherwise to a new branch."""
        if not branches or not turn.prompt.startswith(branches[-1].text):
            branches.append(_Branch())
        branch = branches[-1]
        search_from = branch.spans[-1].tail_start if branch.spans else 0
        special_tokens = self._special_token_pattern.finditer(turn.prompt, search_from)
        tail_start = max((token.start() for token in special_tokens), default=0)
        branch.text = turn.prompt + turn.reply
        branch.spans.append(_ReplySpan(tail_start, len(turn.prompt), len(branch.text), turn.stop))
        self._stop_tokens.add(turn.stop)

    def _extend_last_branch(
        self, rendered: RenderedChat, chat: Conversation, last_index: int, last_turn: RenderedTurn
    ) -> None:
        """Append what the template writes after the last learned reply, so that the ids are its own for the chat."""
        if rendered.is_cut_short or last_index == len(chat.messages) - 1:
            whole_chat = last_turn.chat
        else:
            renderer = self._template.renderer.with_variables(chat.arguments.values)
            whole_chat = renderer.try_render(chat.messages, chat.tools)
        branch = rendered.branches[-1]
        if whole_chat.startswith(branch.text):
            branch.text = whole_chat

    def _sequences_of(
        self, branch: _Branch, encoding: "Encoding", ids_of_tail: dict[str, list[int]]
    ) -> Iterator[TokenSequence]:
        """Yield the branch as one sequence, after a separate one for each reply that cannot be supervised within it.

        A reply is supervised within the branch if its prompt's tail has the same tokens there as it has by itself.
        """
        ids = encoding.ids
        supervised = np.zeros(len(ids), dtype=np.bool_)
        for span in branch.spans:
            tail_ids = ids_of_tail[branch.prompt_tail(span)]
            first_tail_token = _token_at(encoding, span.tail_start) if span.tail_start else 0
            first_reply_token = first_tail_token + len(tail_ids)
            if ids[first_tail_token:first_reply_token] == tail_ids:
                last_reply_token = _token_at(encoding, span.end - 1)
                # Nothing predicts a sequence's first token.
                supervised[max(first_reply_token, 1) : last_reply_token + 1] = True
            else:
                yield self._tokenize_separately(branch.text, span)
        if supervised.any():
            yield TokenSequence(np.array(ids, dtype=np.int32), supervised)

    def _tokenize_separately(self, text: str, span: _ReplySpan) -> TokenSequence:
        """Tokenize a prompt and its reply apart, because together they would have a token that spans the two.

        Inference has already sent the prompt's last token, so the model could never write the merged one.
        """
        # The stop token goes before the reply and is then dropped: after a special token, a tokenizer adds no space.
        prompt, reply = tokenize(self._tokenizer, [text[: span.start], span.stop + text[span.start : span.end]])
        reply_ids = reply.ids[1:] if span.stop else reply.ids
        ids = prompt.ids + reply_ids
        supervised = np.arange(len(ids)) >= len(prompt)
        return TokenSequence(np.array(ids, dtype=np.int32), supervised)


def tokenize(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], add_special_tokens: bool = False
) -> list["Encoding"]:
    """Tokenize a batch of texts. Each text's encoding has its `ids`, and can map a character to its token."""
    if not texts:
        return []
    batch = tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
    return list(batch.encodings)


def _token_at(encoding: "Encoding", offset: int) -> int:
    """Return the index of the token that holds a character. Only special tokens are looked up, so there is one."""
    return cast(int, encoding.char_to_token(offset))


def _lost_from_reply(message: Message, rendered_reply: str) -> Iterator[str]:
    """Describe each part of a reply that is missing from its rendering."""
    reasoning, answer = split_reasoning(message)
    if (answer["content"] or "").strip() not in rendered_reply:
        yield "a reply's text"
    if reasoning.strip() not in rendered_reply:
        yield "a reply's reasoning"
    if any(call["function"]["name"] not in rendered_reply for call in message.get("tool_calls", ())):
        yield "a tool call"


def _lost_from_prompt(messages: list[Message], prompt: str) -> Iterator[str]:
    """Describe each system or user message that is missing from the prompt."""
    for message in messages:
        if message["role"] in ("system", "user") and any(text.strip() not in prompt for text in texts_of(message)):
            yield f"a {message['role']} message"
