"""Turns rows into prompts for generation, each with the replies that the data gives for it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.encoder import tokenize
from lora_ops.chat.parsing import ParsedReply, ReplyParser
from lora_ops.chat.plain_text import TextEncoder
from lora_ops.chat.renderer import Tools
from lora_ops.chat.row_template import RowTemplate
from lora_ops.data.images import Image
from lora_ops.data.message_images import text_of
from lora_ops.data.messages import Conversation, Message
from lora_ops.data.notes import Notes
from lora_ops.data.pairs import Continuation
from lora_ops.data.records import InvalidRow, require_valid_unicode
from lora_ops.data.rows import Row
from lora_ops.data.template_arguments import NO_ARGUMENTS, TemplateArguments
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Prompt:
    """A prompt holds the tokens to generate from, and what the generated reply is to be compared with."""

    row: Row
    text: str
    """This is the text of the prompt's last message, or all of a prompt that is no chat."""
    token_ids: list[int]
    """A prompt for an endpoint has none, since that is sent the messages."""
    tools: Tools
    """The reply may call these tools. None means that no call is looked for, unlike an empty list."""
    references: list[ParsedReply]
    """The data gives these replies to the prompt."""
    messages: list[Message] | None = None
    """These are the prompt's messages, or None if it does not go through the chat template."""
    merged: list["Prompt"] = field(default_factory=list)
    """If this stands for the equal prompts of one or more rows, these are those, each with its own reference."""
    arguments: TemplateArguments = NO_ARGUMENTS
    """An endpoint is sent these for its chat template. For a local model, the tokens show them already."""

    @property
    def identity(self) -> tuple[int, ...] | str:
        """Return a value that is equal for two prompts if the model cannot tell them apart."""
        if self.token_ids:
            return tuple(self.token_ids)
        sent = [self.messages, self.tools or None, dict(self.arguments.values), self.arguments.thinking]
        return json.dumps(sent, default=lambda value: value.digest if isinstance(value, Image) else str(value))

    @property
    def originals(self) -> list["Prompt"]:
        """Return the prompt of each row that this stands for."""
        return self.merged or [self]


def prompts_to_answer(
    dataset: TokenizedDataset,
    config: DataConfig,
    tokenizer: "PreTrainedTokenizerBase | None",
    is_wanted: Callable[[Prompt], bool] = lambda prompt: True,
) -> list[Prompt]:
    """Return one prompt for each row: all of it up to its last reply, if it ends with one.

    Without a tokenizer, the prompts are for an endpoint.
    """
    notes = dataset.notes
    limit = config.max_length or config.max_positions
    builder = _builder_for(dataset, config, tokenizer)
    prompts = []
    for row in _with_documents_split(dataset.rows):
        try:
            for prompt in builder.prompts(row, every_reply=False):
                if limit and len(prompt.token_ids) >= limit:
                    length = len(prompt.token_ids)
                    problem = f"its prompt of {length:,} tokens leaves no room for a reply within {limit:,}"
                    raise InvalidRow(f"{problem} (see {flag('--max-length')})" if config.max_length else problem)
                if is_wanted(prompt):
                    prompts.append(prompt)
        except InvalidRow as problem:
            notes.report_invalid(row.where, row.place, str(problem), [])
        if isinstance(row.content, str):
            advice = f"To ask it in a chat, use {flag('--prompt-column')}."
            notes.warn(f"{notes.name}: plain text is continued as it stands. {advice}")
    return _summarize_and_require_some(prompts, notes)


def prompts_to_score(
    dataset: TokenizedDataset,
    rows: Sequence[Row],
    config: DataConfig,
    tokenizer: "PreTrainedTokenizerBase | None",
    is_scorable: Callable[[Prompt], bool],
) -> list[Prompt]:
    """Return a prompt for each reply in `rows` that training would learn, and for each row that has no reply.

    Equal prompts are merged into one, which has all their replies as its references.
    """
    _refuse_plain_text(rows)
    notes = dataset.notes
    builder = _builder_for(dataset, config, tokenizer)
    prompt_by_identity: dict[object, Prompt] = {}
    too_long_count = 0
    for row in rows:
        if row.where in notes.invalid_places:
            continue
        try:
            for prompt in builder.prompts(row, every_reply=True):
                if len(prompt.token_ids) >= dataset.max_length:
                    too_long_count += 1
                elif is_scorable(prompt):
                    empty = replace(prompt, references=[], merged=[])
                    joint = prompt_by_identity.setdefault(prompt.identity, empty)
                    joint.references.extend(prompt.references)
                    joint.merged.append(prompt)
        except InvalidRow as problem:
            notes.report_invalid(row.where, row.place, str(problem), [])
    if too_long_count:
        limit = flag("--max-length", dataset.max_length)
        notes.warn(f"{notes.name}: {too_long_count:,} of the prompts pass {limit}, and are not scored.")
    return _summarize_and_require_some(list(prompt_by_identity.values()), notes)


def _refuse_plain_text(rows: Sequence[Row]) -> None:
    for row in rows:
        if isinstance(row.content, str):
            raise BadInput(
                "unknown_format",
                f"{row.where} is plain text, which has no prompt and no reply to score.",
                f"Give chats, or name {flag('--prompt-column')} and {flag('--response-column')}.",
            )


def _with_documents_split(rows: Sequence[Row]) -> Iterator[Row]:
    """Yield the rows, but for a file of prose yield each line that is not blank as a row of its own."""
    for row in rows:
        if not (row.is_document and isinstance(row.content, str)):
            yield row
            continue
        file_prefix = row.place.removesuffix("line 1")
        for number, line in enumerate(row.content.split("\n"), start=1):
            if line.strip():
                yield row._replace(place=f"{file_prefix}line {number}", content=line)


def _builder_for(
    dataset: TokenizedDataset, config: DataConfig, tokenizer: "PreTrainedTokenizerBase | None"
) -> "_PromptBuilder":
    return _MessagesBuilder(dataset, config) if tokenizer is None else _TokensBuilder(dataset, config, tokenizer)


class _PromptBuilder(ABC):
    """Makes the prompts of a dataset's rows."""

    def prompts(self, row: Row, every_reply: bool) -> Iterator[Prompt]:
        """Yield the prompt of each of a row's learned replies, or only its last prompt if `every_reply` is False."""
        for prompt in self._prompts_in_content(row, every_reply):
            has_only_answer = row.answer and not prompt.references
            yield replace(prompt, references=[ParsedReply(row.answer)]) if has_only_answer else prompt

    @abstractmethod
    def _prompts_in_content(self, row: Row, every_reply: bool) -> Iterator[Prompt]:
        """Yield the same prompts, with only the references that the row's own messages or text give."""


class _MessagesBuilder(_PromptBuilder):
    """Makes prompts for an endpoint, which applies its own chat template."""

    def __init__(self, dataset: TokenizedDataset, config: DataConfig) -> None:
        dataset.thinking = config.thinking
        self._thinking = {"auto": None, "on": True, "off": False}[config.thinking]
        messages = (message for row in dataset.rows for chat in row.chats for message in chat.messages)
        self._any_row_calls_tools = any("tool_calls" in message for message in messages)

    def _prompts_in_content(self, row: Row, every_reply: bool) -> Iterator[Prompt]:
        if not row.chats:
            raise InvalidRow(f"an endpoint takes only chats. To ask a text in one, use {flag('--prompt-column')}")
        chat = row.chats[0]
        tools = chat.tools or ([] if self._any_row_calls_tools else None)
        arguments = chat.arguments
        if arguments.thinking is None:
            arguments = replace(arguments, thinking=self._thinking)
        for index, reply in _replies_to_prompt_for(chat, every_reply):
            messages = chat.messages[:index]
            require_valid_unicode(json.dumps(messages, ensure_ascii=False, default=str))
            references = [ParsedReply.from_message(reply)] if reply else []
            yield Prompt(row, text_of(messages[-1]), [], tools, references, messages, arguments=arguments)


class _TokensBuilder(_PromptBuilder):
    """Makes prompts for a local model, with the same template and arguments that training uses."""

    def __init__(self, dataset: TokenizedDataset, config: DataConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._rows = dataset.rows
        self._tokenizer = tokenizer
        self._row_template = RowTemplate(dataset, config, tokenizer)
        self._text_encoder = TextEncoder(tokenizer, self._row_template.markup)

    def _prompts_in_content(self, row: Row, every_reply: bool) -> Iterator[Prompt]:
        if isinstance(row.content, str):
            require_valid_unicode(row.content)
            token_ids = self._text_encoder.prompt_ids(row.content, is_rendered=False)
            yield Prompt(row, row.content, token_ids, tools=None, references=[])
        elif continuation := self._row_template.continuation(row):
            if not (every_reply and _has_only_excluded_replies(row)):
                yield self._continuation_prompt(row, continuation)
        else:
            yield from self._chat_prompts(row, every_reply)

    def _continuation_prompt(self, row: Row, continuation: Continuation) -> Prompt:
        """Return the prompt of a row that goes through no template. A pair's reference is its chosen reply."""
        require_valid_unicode(continuation.prompt)
        token_ids = self._text_encoder.prompt_ids(continuation.prompt, continuation.is_rendered)
        reply = continuation.replies[0] if continuation.replies else ""
        reply, _ = self._row_template.markup.split_stop(reply)
        if not reply.strip():
            return Prompt(row, continuation.prompt, token_ids, tools=None, references=[])
        if not continuation.is_rendered:
            return Prompt(row, continuation.prompt, token_ids, tools=None, references=[ParsedReply(reply)])
        # A rendered reply is written as the model writes one, so it is parsed in the same way.
        tools: Tools = [] if self._any_row_calls_tools else None
        reference = self._parser.parse(token_ids, self._token_ids(reply), tools)
        return Prompt(row, continuation.prompt, token_ids, tools, [reference])

    def _chat_prompts(self, row: Row, every_reply: bool) -> Iterator[Prompt]:
        template = self._row_template.template
        is_open_question = not every_reply and not row.chats[0].ends_with_reply
        chat = self._row_template.chats(row, is_open_question)[0]
        if every_reply:
            chat = template.split_parallel_calls(chat)
        messages = chat.messages
        tools = self._expected_tools(chat)
        for index, reply in _replies_to_prompt_for(chat, every_reply):
            token_ids = template.prompt_ids(chat.up_to(index))
            references = [self._parser.reference(reply, tools)] if reply else []
            yield Prompt(row, text_of(messages[index - 1]), token_ids, tools, references, messages[:index])

    def _expected_tools(self, chat: Conversation) -> Tools:
        """Return the chat's tools, or an empty list if a call may come without any, or else None."""
        if chat.tools:
            return chat.tools
        # Some templates take tools under names of their own, such as xml_tools.
        offers_tools = any(name.endswith("_tools") and value for name, value in chat.arguments.values.items())
        return [] if offers_tools or self._any_row_calls_tools else None

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self._tokenizer)

    @cached_property
    def _any_row_calls_tools(self) -> bool:
        """Return whether any row calls a tool. If so, calls are also looked for in replies that should have none."""
        for chat in (row.chats[0] for row in self._rows if row.chats):
            for message in chat.messages:
                if message["role"] == "assistant" and self._parser.reference(message, chat.tools).calls:
                    return True
        return False

    def _token_ids(self, text: str) -> list[int]:
        require_valid_unicode(text)
        return list(tokenize(self._tokenizer, [text])[0].ids)


def _replies_to_prompt_for(chat: Conversation, every_reply: bool) -> Iterator[tuple[int, Message | None]]:
    """Yield the index of each reply that is to be generated, with the chat's own reply there if that is learned."""
    # A reply that opens the chat has no prompt.
    learned_indices = [index for index, is_learned in enumerate(chat.learned) if is_learned and index > 0]
    if every_reply and (learned_indices or chat.exclusion_keys):
        reply_indices = learned_indices
    elif chat.ends_with_reply:
        reply_indices = [len(chat.messages) - 1]
    else:
        reply_indices = [len(chat.messages)]

    for index in reply_indices:
        if index == 0:
            raise InvalidRow("it has no prompt")
        yield index, chat.messages[index] if index in learned_indices else None


def _has_only_excluded_replies(row: Row) -> bool:
    """Return whether keys such as `label` leave the row's first chat with nothing to learn."""
    if not row.chats:
        return False
    chat = row.chats[0]
    return bool(chat.exclusion_keys) and not any(chat.learned)


def _summarize_and_require_some(prompts: list[Prompt], notes: Notes) -> list[Prompt]:
    """Warn about the rows that were skipped, and return the prompts. Raise BadInput if there are none."""
    notes.summarize({"invalid": "skipped as invalid"})
    if not prompts:
        hint = f"Check the file, and {flag('--max-length')}."
        raise BadInput("no_data", f"{notes.name} has no prompt to answer.", hint)
    return prompts
