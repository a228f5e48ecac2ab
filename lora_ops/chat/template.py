"""Extends a model's chat template, so that the chats at hand pass through it without losing anything."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING

import jinja2
import numpy as np

from lora_ops.chat.capabilities import TemplateCapabilities
from lora_ops.chat.images import with_image_ids
from lora_ops.chat.preamble import REWRITES, TEXTS_AS_PARTS, Rewrite, preamble
from lora_ops.chat.renderer import Renderer
from lora_ops.data.message_images import images_of
from lora_ops.data.messages import Conversation, Message, split_reasoning
from lora_ops.data.records import Warn, require_valid_unicode
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""A base model gets this template. It needs no new tokens, which a frozen embedding could not learn."""


def features_of(chat: Conversation) -> set[str]:
    """Return the features that a template needs for this chat, by their names in `preamble.REWRITES`."""
    roles = [message["role"] for message in chat.messages]
    used = {
        "reasoning": any("reasoning_content" in message for message in chat.messages),
        "tool_calls": any("tool_calls" in message for message in chat.messages),
        "tool_results": "tool" in roles,
        "tools": bool(chat.tools),
        "system": roles[:1] == ["system"],
        "later_system": "system" in roles[1:],
        "consecutive_users": ("user", "user") in pairwise(roles),
    }
    return {feature for feature, is_used in used.items() if is_used}


class ChatTemplate:
    """This is a model's chat template, behind a preamble that rewrites whatever the template cannot express.

    `sources` holds the resulting Jinja by name, `renderer` runs it, `capabilities` says what it can express, and
    `is_extended` says whether it differs from the model's own.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        features: Collection[str],
        warn: Warn,
        thinking: bool | None = None,
        now: datetime | None = None,
    ) -> None:
        """Extend the tokenizer's template by those of `features` that it lacks. The tokenizer is not changed.

        `thinking` becomes the template's default mode, and None keeps its own. `now` is the time that it sees.
        """
        self.thinking = thinking
        self._tokenizer = tokenizer
        self._warn = warn
        self._now = now or datetime.now()
        self._original_sources = _template_sources(tokenizer, warn)

        # Each step probes the template as the step before has left it, because some templates show reasoning only
        # when thinking is on.
        self._use_preamble("")
        defaults = {} if thinking is None else self.capabilities.variables_for_thinking(thinking)
        self._use_preamble(preamble((), defaults))
        self._has_reasoning_field = self.capabilities.has("reasoning")
        rewrites = list(self._needed_rewrites(features))
        if rewrites and self.renderer.takes_only_parts:
            rewrites.append(TEXTS_AS_PARTS)
        self._use_preamble(preamble(rewrites, defaults))

    @property
    def heeds_thinking(self) -> bool:
        """Return whether the template has a variable that switches thinking on and off."""
        return self.capabilities.thinking_switch is not None

    @cached_property
    def variables(self) -> set[str]:
        """Return the names that the template's code uses. An argument with any other name would be ignored."""
        names = set()
        for source in self._original_sources.values():
            tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(source) if kind != "whitespace"]
            for (_, previous_text), (kind, text) in pairwise(tokens):
                is_attribute = previous_text == "."
                if kind == "name" and not is_attribute:
                    names.add(text)
        return names

    def install(self) -> None:
        """Make this the tokenizer's template, and so the one that is saved with it."""
        self._tokenizer.chat_template = self.sources if len(self.sources) > 1 else self.sources["default"]

    def fit(self, chat: Conversation) -> Conversation:
        """Return the chat with its reasoning and tool calls in the form that this template reads."""
        chat = self.split_parallel_calls(chat)
        messages = [
            self._fit_reply(message) if message["role"] == "assistant" else message for message in chat.messages
        ]
        return replace(chat, messages=messages)

    def split_parallel_calls(self, chat: Conversation) -> Conversation:
        """Return the chat with one tool call in each reply, if the template cannot show several."""
        has_parallel_calls = any(len(message.get("tool_calls", ())) > 1 for message in chat.messages)
        if not has_parallel_calls or self.capabilities.parallel_calls:
            return chat
        self._warn("The chat template takes one tool call a turn, so parallel calls were made one after another.")
        return _one_call_a_turn(chat)

    def prompt(self, chat: Conversation) -> str:
        """Return the text that asks the model for the chat's next reply."""
        renderer = self.renderer.with_variables(chat.arguments.values)
        return renderer.render(self.fit(chat).messages, chat.tools, add_generation_prompt=True)

    def prompt_ids(self, chat: Conversation) -> list[int]:
        """Return the tokens of `prompt`, in which the chat's images have their own ids."""
        text = self.prompt(chat)
        require_valid_unicode(text)
        token_ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return list(with_image_ids(np.array(token_ids, np.int32), images_of(chat.messages)).tolist())

    def _fit_reply(self, message: Message) -> Message:
        message = self._fit_reasoning(message)
        if "tool_calls" in message:
            return self._fit_calls(message)
        return message

    def _fit_reasoning(self, message: Message) -> Message:
        """Move a reply's reasoning to the key that the template reads, or drop it if thinking is off."""
        reasoning, answer = split_reasoning(message)
        if reasoning and self.thinking is False:
            self._warn(
                f"The replies' reasoning was left out, because thinking is off. {flag('--thinking', 'on')} trains it."
            )
            return answer
        if not self._has_reasoning_field:
            return message
        if reasoning:
            return answer | {str(self.capabilities.reasoning_key): reasoning}
        return answer

    def _fit_calls(self, message: Message) -> Message:
        """Put a reply's tool calls in the template's style, and drop any text that would hide them."""
        style = self.capabilities.call_style
        if style is None:
            return message
        if message["content"] and not self.capabilities.calls_beside_text:
            self._warn("The chat template has no place for text beside a tool call, so such text was left out.")
            message = message | {"content": ""}
            message.pop("reasoning_content", None)
        return style.apply(message)

    def _needed_rewrites(self, features: Collection[str]) -> Iterator[Rewrite]:
        """Yield the rewrite for each feature that the template lacks and that the chats, or another rewrite, need."""
        needed = set(features)
        for rewrite in REWRITES:
            if rewrite.feature in needed and not self.capabilities.has(rewrite.feature):
                # Of the rewrites that only another rewrite needs, only that of the system prompt gets a warning.
                if rewrite.feature in features or rewrite.feature == "system":
                    self._warn(rewrite.warning)
                needed.update(rewrite.needs)
                yield rewrite

    def _use_preamble(self, jinja: str) -> None:
        """Put `jinja` before the original template, instead of any earlier preamble."""
        self.is_extended = bool(jinja)
        self.sources = {name: jinja + source for name, source in self._original_sources.items()}
        self.renderer = Renderer(self._tokenizer, self.sources, self._now)
        self.capabilities = TemplateCapabilities(self.renderer)


def _template_sources(tokenizer: "PreTrainedTokenizerBase", warn: Warn) -> dict[str, str]:
    """Return the Jinja of the tokenizer's templates by name, or mlkit's default template if it has none."""
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        if "default" not in templates:
            message = f"The model has several chat templates ({', '.join(templates)}), and none is the default."
            raise BadInput("bad_model", message, f"Give one with {flag('--chat-template')}.")
        return dict(templates)
    if templates:
        return {"default": templates}
    if not tokenizer.eos_token:
        message = "The model has neither a chat template nor an end-of-text token."
        raise BadInput("bad_model", message, f"Give a template with {flag('--chat-template')}.")
    warn("The model has no chat template, so mlkit's User:/Assistant: one is used. Adapters carry it along.")
    return {"default": DEFAULT_TEMPLATE}


def _one_call_a_turn(chat: Conversation) -> Conversation:
    """Split each reply with several tool calls into a reply for each call, followed by that call's result."""
    messages: list[Message] = []
    learned: list[bool] = []
    index = 0
    while index < len(chat.messages):
        message = chat.messages[index]
        is_learned = chat.learned[index]
        index += 1
        if len(message.get("tool_calls", ())) < 2:
            messages.append(message)
            learned.append(is_learned)
            continue
        results = list(takewhile(lambda following: following["role"] == "tool", chat.messages[index:]))
        index += len(results)
        for split_message in _interleave_calls_and_results(message, results):
            messages.append(split_message)
            learned.append(is_learned and split_message["role"] != "tool")
    return replace(chat, messages=messages, learned=learned)


def _interleave_calls_and_results(reply: Message, results: list[Message]) -> Iterator[Message]:
    """Yield a reply for each call and then its result. The first keeps the original reply's text and reasoning.

    Results are matched to calls by id if each has the id of a different call, and otherwise by their order.
    """
    calls = reply["tool_calls"]
    result_by_id = {result.get("tool_call_id"): result for result in results}
    call_ids = {call.get("id", "") for call in calls}
    match_by_id = len(result_by_id) == len(results) and result_by_id.keys() <= call_ids
    for index, call in enumerate(calls):
        message = reply if index == 0 else {"role": "assistant", "content": ""}
        yield message | {"tool_calls": [call]}
        if not match_by_id:
            yield from results[index : index + 1]
        elif call.get("id") in result_by_id:
            yield result_by_id[call.get("id")]
    if not match_by_id:
        yield from results[len(calls) :]
