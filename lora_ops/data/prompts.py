"""Rows as prompts to answer, each with the replies that the data gives for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lora_ops.data.dataset import DataConfig, Dataset
from lora_ops.data.encoder import tokenize
from lora_ops.data.parsing import Reply
from lora_ops.data.records import InvalidRow
from lora_ops.data.renderer import Tools
from lora_ops.data.rows import Row
from lora_ops.data.template import ChatTemplate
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
    template = install_template(dataset, config, tokenizer) if any(row.chats for row in dataset.rows) else None
    for row in dataset.rows:
        try:
            for prompt in _prompts(row, template, tokenizer, every_reply=False):
                if limit and len(prompt.token_ids) >= limit:
                    raise InvalidRow(f"its prompt has {len(prompt.token_ids):,} tokens, and the limit is {limit:,}")
                prompts.append(prompt)
        except InvalidRow as problem:
            notes.reject(row.where, row.place, str(problem), [])
        if not row.chats:
            notes.warn(f"{notes.name}: plain text is continued as it stands. To ask it in a chat, use --prompt-column.")
    notes.summarize({"invalid": "skipped as invalid"})
    return _unless_empty(prompts, notes.name)


def prompts_to_score(dataset: Dataset, rows: Sequence[Row], config: DataConfig, tokenizer: Any) -> list[Prompt]:
    """One for each reply that training would learn. The replies to the same prompt are its references."""
    notes, prompts, too_long = dataset.notes, dict[tuple[int, ...], Prompt](), 0
    if texts := [row for row in rows if not row.chats]:
        message = f"{texts[0].where} is plain text, which has no prompt and no reply to score."
        raise BadInput("unknown_format", message, "Give chats, or name --prompt-column and --response-column.")
    template = install_template(dataset, config, tokenizer)
    for row in rows:
        try:
            for prompt in _prompts(row, template, tokenizer, every_reply=True):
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
    return _unless_empty(list(prompts.values()), notes.name)


def _prompts(row: Row, template: ChatTemplate | None, tokenizer: Any, every_reply: bool) -> Iterator[Prompt]:
    if isinstance(row.content, str):
        for text in filter(str.strip, row.content.splitlines()) if row.is_document else [row.content]:
            yield Prompt(row, text, _token_ids(tokenizer, text, add_special_tokens=True), None, [])
        return
    assert template is not None
    chat = row.chats[0]
    messages, calls_tools = chat.messages, any("tool_calls" in message for message in chat.messages)
    last = len(messages) - (bool(messages) and messages[-1]["role"] == "assistant")
    learned = [index for index, is_learned in enumerate(chat.learned) if is_learned and index]
    for index in learned if every_reply and (learned or chat.flags) else [last]:
        if not index:
            raise InvalidRow("it has no prompt")
        text = template.prompt(replace(chat, messages=messages[:index], learned=chat.learned[:index]))
        references = [Reply.of(messages[index])] if index in learned else []
        tools = chat.tools or ([] if calls_tools else None)
        yield Prompt(row, messages[index - 1]["content"], _token_ids(tokenizer, text), tools, references)


def _token_ids(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    if text != text.encode(errors="replace").decode():
        raise InvalidRow("the text holds half of a surrogate pair, as when an emoji is cut in two")
    return list(tokenize(tokenizer, [text], add_special_tokens)[0].ids)


def _unless_empty(prompts: list[Prompt], name: str) -> list[Prompt]:
    if not prompts:
        raise BadInput("no_data", f"{name} has no prompt to answer.", "Check the file, and --max-length.")
    return prompts
