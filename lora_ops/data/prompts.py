"""Rows as prompts to answer, each with the replies that the data gives for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lora_ops.data.dataset import DataConfig, Dataset
from lora_ops.data.encoder import tokenize
from lora_ops.data.notes import Notes
from lora_ops.data.parsing import Reply, ReplyParser
from lora_ops.data.records import InvalidRow
from lora_ops.data.renderer import Tools
from lora_ops.data.rows import Row
from lora_ops.data.tokenizing import install_template
from mlkit_core.errors import BadInput


@dataclass(frozen=True)
class Prompt:
    row: Row
    text: str
    """Its last message."""
    token_ids: list[int]
    tools: Tools
    """None where no tool call is expected."""
    references: list[Reply]


def prompts_to_answer(dataset: Dataset, config: DataConfig, tokenizer: Any) -> list[Prompt]:
    """One for each row: all of it up to its last reply, if it ends with one."""
    notes, limit, prompts = dataset.notes, config.max_length or config.max_positions, []
    asker = _Asker(dataset, config, tokenizer)
    for row in dataset.rows:
        try:
            for prompt in asker.prompts(row, every_reply=False):
                if limit and len(prompt.token_ids) >= limit:
                    raise InvalidRow(f"its prompt has {len(prompt.token_ids):,} tokens, and the limit is {limit:,}")
                prompts.append(prompt)
        except InvalidRow as problem:
            notes.reject(row.where, row.place, str(problem), [])
        if not row.chats:
            notes.warn(f"{notes.name}: plain text is continued as it stands. To ask it in a chat, use --prompt-column.")
    return _finished(prompts, notes)


def prompts_to_score(dataset: Dataset, rows: Sequence[Row], config: DataConfig, tokenizer: Any) -> list[Prompt]:
    """One for each reply that training would learn. The replies to the same prompt are its references."""
    notes, prompts, too_long = dataset.notes, dict[tuple[int, ...], Prompt](), 0
    if texts := [row for row in rows if not row.chats]:
        message = f"{texts[0].where} is plain text, which has no prompt and no reply to score."
        raise BadInput("unknown_format", message, "Give chats, or name --prompt-column and --response-column.")
    asker = _Asker(dataset, config, tokenizer)
    for row in (each for each in rows if each.where not in notes.rejected):
        try:
            for prompt in asker.prompts(row, every_reply=True):
                if len(prompt.token_ids) >= dataset.max_length:
                    too_long += 1
                elif (first := prompts.setdefault(tuple(prompt.token_ids), prompt)) is not prompt:
                    first.references.extend(prompt.references)
        except InvalidRow as problem:
            notes.reject(row.where, row.place, str(problem), [])
    if too_long:
        notes.warn(
            f"{notes.name}: {too_long:,} of the prompts pass --max-length {dataset.max_length}, and are not scored."
        )
    return _finished(list(prompts.values()), notes)


class _Asker:
    def __init__(self, dataset: Dataset, config: DataConfig, tokenizer: Any) -> None:
        self._tokenizer, chats = tokenizer, [row.chats[0] for row in dataset.rows if row.chats]
        if chats:
            self._template, self._parser = install_template(dataset, config, tokenizer), ReplyParser(tokenizer)
        # If any row calls a tool, then a call is also looked for in the replies that should have none.
        replies = ((each, chat.tools) for chat in chats for each in chat.messages if each["role"] == "assistant")
        self._calls_tools = any(self._parser.reference(*reply).calls for reply in replies)

    def prompts(self, row: Row, every_reply: bool) -> Iterator[Prompt]:
        if isinstance(row.content, str):
            for text in filter(str.strip, row.content.splitlines()) if row.is_document else [row.content]:
                yield Prompt(row, text, _token_ids(self._tokenizer, text, add_special_tokens=True), None, [])
            return
        chat = self._template.fit_turns(row.chats[0]) if every_reply else row.chats[0]
        messages, tools = chat.messages, chat.tools or ([] if self._calls_tools else None)
        last = len(messages) - (bool(messages) and messages[-1]["role"] == "assistant")
        learned = [index for index, is_learned in enumerate(chat.learned) if is_learned and index]
        for index in learned if every_reply and (learned or chat.flags) else [last]:
            if not index:
                raise InvalidRow("it has no prompt")
            text = self._template.prompt(replace(chat, messages=messages[:index], learned=chat.learned[:index]))
            references = [self._parser.reference(messages[index], tools)] if index in learned else []
            yield Prompt(row, messages[index - 1]["content"], _token_ids(self._tokenizer, text), tools, references)


def _token_ids(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    if text != text.encode(errors="replace").decode():
        raise InvalidRow("the text holds half of a surrogate pair, as when an emoji is cut in two")
    return list(tokenize(tokenizer, [text], add_special_tokens)[0].ids)


def _finished(prompts: list[Prompt], notes: Notes) -> list[Prompt]:
    notes.summarize({"invalid": "skipped as invalid"})
    if not prompts:
        raise BadInput("no_data", f"{notes.name} has no prompt to answer.", "Check the file, and --max-length.")
    return prompts
