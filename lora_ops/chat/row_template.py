"""Fits a dataset's rows to the chat template: each row's thinking mode, its arguments and its stop tokens."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.markup import ChatMarkup
from lora_ops.chat.rendered import Remark, as_continuation
from lora_ops.chat.template import ChatTemplate, features_of
from lora_ops.data.messages import Conversation, Message, split_reasoning
from lora_ops.data.pairs import Continuation
from lora_ops.data.records import InvalidRow
from lora_ops.data.rows import Row
from lora_ops.data.template_arguments import NO_ARGUMENTS, TemplateArguments
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RESERVED_ARGUMENTS = {
    "messages",
    "conversation",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "mlkit",
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "bos_token",
    "eos_token",
    "self",
}
"""These steer the rendering itself, so a row may not set them."""


class RowTemplate:
    """Prepares each row of one dataset for the chat template.

    Training and generation both take a row's chats from here, so that they send the same prompts.
    """

    def __init__(self, dataset: TokenizedDataset, config: DataConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._dataset = dataset
        self._config = config
        self._tokenizer = tokenizer
        self.markup = ChatMarkup() if config.earlier_rules else ChatMarkup.from_tokenizer(tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        """Return the chat template, extended as the dataset's chats need. On first use it becomes the tokenizer's."""
        dataset = self._dataset
        thinking = self._config.thinking
        if thinking == "auto":
            thinking = "on" if self._any_row_reasons else "off"
        features: set[str] = set()
        for chat in self._all_chats():
            features |= features_of(chat)
        if thinking == "off":
            features.discard("reasoning")
        template = ChatTemplate(self._tokenizer, features, dataset.notes.warn, thinking == "on", self._config.now)
        template.install()
        dataset.thinking = thinking
        return template

    def continuation(self, row: Row) -> Continuation | None:
        """Return the row as text to use as written, or None if it is plain text or needs the chat template."""
        remark = partial(self._dataset.notes.remark, row.place)
        return as_continuation(row, self.markup, self._config.system, remark)

    def chats(self, row: Row, is_open_question: bool = False) -> list[Conversation]:
        """Return the row's chats, with the very arguments that the template is to get.

        `is_open_question` says that only a reply that the row lacks is wanted, so its earlier replies decide nothing.
        """
        if self._config.earlier_rules or not row.chats:
            return row.chats
        remark = partial(self._dataset.notes.remark, row.place)
        thinking = self._thinking_mode(row, is_open_question, remark)
        values = self._checked_arguments(row.chats[0], remark)
        switch = self.template.capabilities.thinking_switch
        if switch and thinking != self.template.thinking:
            values[switch.name] = switch.on if thinking else switch.off
        arguments = TemplateArguments(values) if values else NO_ARGUMENTS

        chats = []
        for chat in row.chats:
            messages = [self._fit_message(message, thinking, remark) for message in chat.messages]
            chats.append(replace(chat, messages=messages, arguments=arguments))
        given = row.chats[0].arguments
        if any(name in given.values for name in values):
            self._remark_on_ignored_arguments(chats[0], given, remark)
        return chats

    def _all_chats(self) -> Iterator[Conversation]:
        return (chat for row in self._dataset.rows for chat in row.chats)

    @cached_property
    def _any_row_reasons(self) -> bool:
        """Return whether any row has reasoning, not counting the rows that ask for thinking to be off."""
        return any(_has_reasoning(chat) and chat.arguments.thinking is not False for chat in self._all_chats())

    def _thinking_mode(self, row: Row, is_open_question: bool, remark: Remark) -> bool:
        """Return the mode that the row asks for, or else the one that its replies show, or else the dataset's."""
        dataset_mode = bool(self.template.thinking)
        has_reasoning = any(_has_reasoning(chat) for chat in row.chats)
        if has_reasoning and not dataset_mode:
            return False  # --thinking off leaves out all reasoning, and the template warns of that.

        has_reply = not is_open_question and row.has_reply
        answers_without_reasoning = has_reply and not has_reasoning
        asked_mode = self._asked_mode(row.chats[0])
        if asked_mode is not None:
            self._remark_on_asked_mode(asked_mode, has_reasoning, remark)
            thinking = asked_mode
        elif dataset_mode and answers_without_reasoning and (self._any_row_reasons or self._config.mixes_thinking):
            self._dataset.mixes_thinking = True
            thinking = self._mode_without_reasoning(remark)
        else:
            thinking = dataset_mode

        is_switched_on = thinking and self.template.heeds_thinking
        if is_switched_on and has_reply and any(_learns_a_reply_without_reasoning(chat) for chat in row.chats):
            cause = (
                "another reply in the row reasons" if has_reasoning else f"the row or {flag('--thinking')} asks for it"
            )
            remark(f"with a reply that has no reasoning although thinking is on, because {cause}")
        return thinking

    def _remark_on_asked_mode(self, asked_mode: bool, has_reasoning: bool, remark: Remark) -> None:
        """Remark on a row's own mode if the template cannot follow it, or if it overrules the user's choice."""
        needs_switch = not (asked_mode and has_reasoning)
        if needs_switch and not self.template.heeds_thinking:
            remark("with a thinking mode of their own, for which the chat template has no switch")
        elif self._config.thinking != "auto" and asked_mode != self.template.thinking:
            choice = flag("--thinking", self._config.thinking)
            remark(f"with a thinking mode of their own, which {choice} does not replace")

    def _mode_without_reasoning(self, remark: Remark) -> bool:
        """Return the mode for a row without reasoning among rows that reason: off, if the template has a switch."""
        if self.template.heeds_thinking:
            remark("without reasoning, for which thinking was switched off")
            return False
        remark("without reasoning, for which thinking stays on, because the chat template has no switch for it")
        return True

    def _asked_mode(self, chat: Conversation) -> bool | None:
        """Return the row's own thinking mode. In SmolLM3's template, a word in the system prompt overrules all else."""
        has_system = bool(chat.messages) and chat.messages[0]["role"] == "system"
        if has_system and "/no_think" in self.template.sources["default"]:
            system = chat.messages[0]["content"]
            if "/no_think" in system or "/think" in system:
                return "/no_think" not in system
        return chat.arguments.thinking

    def _checked_arguments(self, chat: Conversation, remark: Remark) -> dict[str, Any]:
        """Return the row's arguments that the template reads. One that it would ignore makes the row invalid.

        An argument that is empty, false or optional is dropped instead.
        """
        values = {}
        for name, value in chat.arguments.values.items():
            if name in self.template.variables and name not in RESERVED_ARGUMENTS:
                values[name] = value
            elif value in ("", [], {}):
                continue
            elif value is False or name in chat.arguments.optional:
                remark(f"with the template argument {name}, which the chat template does not take")
            else:
                raise InvalidRow(
                    f"the chat template does not take the row's argument {name}. "
                    f"Remove it, or give a template that does with {flag('--chat-template')}"
                )
        return values

    def _remark_on_ignored_arguments(self, chat: Conversation, given: TemplateArguments, remark: Remark) -> None:
        """Remark on each of the row's arguments that has content and yet does not change the rendered chat.

        A template may overrule an argument, as SmolLM3's does custom_instructions when there is a system prompt.
        """
        values = chat.arguments.values
        messages = self.template.fit(chat).messages
        text = self.template.renderer.with_variables(values).try_render(messages, chat.tools)
        for name, value in given.values.items():
            if name not in values or not value:
                continue
            is_missing_text = isinstance(value, str) and value.strip() not in text
            if is_missing_text or isinstance(value, list | dict):
                other_values = {key: values[key] for key in values if key != name}
                text_without_it = self.template.renderer.with_variables(other_values).try_render(messages, chat.tools)
                if text_without_it == text:
                    remark(f"in which the template argument {name} changes nothing")

    def _fit_message(self, message: Message, thinking: bool, remark: Remark) -> Message:
        """Remove any stop token from the end of a reply, and its reasoning if the row has thinking off."""
        if message["role"] != "assistant":
            return message
        text, stop = self.markup.split_stop(message["content"])
        if stop:
            remark(f"with a reply that ends in {stop}, which gives way to the template's own stop token")
            message = message | {"content": text}
        if thinking:
            return message
        reasoning, answer = split_reasoning(message)
        if reasoning and not self.template.thinking:
            return message  # The template leaves it out, with a warning of its own.
        if reasoning:
            remark("whose reasoning was left out, because they ask for thinking to be off")
            return answer
        # With thinking off, a template that has a switch writes any empty reasoning block itself.
        return answer if self.template.heeds_thinking else message


def _has_reasoning(chat: Conversation) -> bool:
    return any(split_reasoning(message)[0] for message in chat.messages if message["role"] == "assistant")


def _learns_a_reply_without_reasoning(chat: Conversation) -> bool:
    replies = (message for message, is_learned in zip(chat.messages, chat.learned, strict=True) if is_learned)
    return not all(split_reasoning(reply)[0] for reply in replies)
