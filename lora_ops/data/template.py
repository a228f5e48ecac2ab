"""A model's chat template, and what it takes to pass a conversation through it without losing anything."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

from lora_ops.data.messages import Conversation, Message, one_turn
from lora_ops.data.records import InvalidRow
from mlkit_core.errors import BadInput, first_line

DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For base models. It needs no new tokens, which a frozen embedding could not learn."""

_USER: Message = {"role": "user", "content": "Hello"}
_REPLY: Message = {"role": "assistant", "content": "Hi"}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": "probe_call", "arguments": {"probe_key": "v"}}}
    ],
}
_RESULT: Message = {"role": "tool", "content": "probe_result", "name": "probe_call", "tool_call_id": "call00001"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool", "parameters": _PARAMETERS}}


class _CallStyle(NamedTuple):
    """Templates disagree on how a tool call is handed to them."""

    arguments_as_text: bool
    content_as_null: bool

    def apply(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = message["tool_calls"]
        if self.arguments_as_text:
            calls = [c | {"function": c["function"] | {"arguments": _json(c["function"]["arguments"])}} for c in calls]
        return message | {"tool_calls": calls, "content": message["content"] or (None if self.content_as_null else "")}


class ChatTemplate:
    """Finds out by trial what the template can express. The rest is written into the text, with a warning."""

    def __init__(self, tokenizer: Any, warn: Callable[[str], None], now: datetime | None = None) -> None:
        self._tokenizer = tokenizer
        self._now = now or datetime.now()
        self._warn = warn

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt_reply: bool = False) -> str:
        try:
            source = _with_fixed_time(self._tokenizer.get_chat_template(tools=tools), self._now)
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt_reply, chat_template=source
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRow(f"the model's chat template refuses the row ({first_line(error)})") from error
        return text

    def fit(self, conversation: Conversation) -> Conversation:
        """The conversation in the form that this template renders in full."""
        if not self._tokenizer.chat_template:
            self._install_default()
        if conversation.tools and not self._shows_tools:
            self._warn("The chat template drops tool definitions, so they were added to the system prompt.")
            conversation = _tools_into_system(conversation)
        conversation = replace(conversation, messages=[self._fit_message(each) for each in conversation.messages])
        if conversation.messages[0]["role"] == "system" and not self._shows_system:
            self._warn("The chat template has no system role, so system prompts were put before the first user turn.")
            conversation = _system_into_user(conversation)
        return conversation

    def _fit_message(self, message: Message) -> Message:
        if any(key in message for key in self._dropped_reasoning_keys):
            self._warn("The chat template drops the replies' reasoning, so it is not trained on.")
        if "tool_calls" in message:
            if self._call_style:
                return self._call_style.apply(message)
            self._warn("The chat template drops tool calls, so they were written into the replies in <tool_call> tags.")
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}
        if message["role"] == "tool" and not self._shows_results:
            self._warn("The chat template has no tool results, so they were written as user turns.")
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        return message

    def _install_default(self) -> None:
        if not self._tokenizer.eos_token:
            message = "The model has neither a chat template nor an end-of-text token."
            raise BadInput("bad_model", message, "Add a chat_template.jinja to its folder.")
        self._tokenizer.chat_template = DEFAULT_TEMPLATE
        self._warn("The model has no chat template, so mlkit's User:/Assistant: one is used. Adapters carry it along.")

    def _trial(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        try:
            return self.render(messages, tools)
        except InvalidRow:
            return ""

    @cached_property
    def _call_style(self) -> _CallStyle | None:
        for style in map(_CallStyle._make, product((False, True), repeat=2)):
            text = self._trial([_USER, style.apply(_CALL)], [_TOOL])
            # Python's own spelling of the arguments, or JSON inside a string, shows that the other form is wanted.
            if (
                "probe_call" in text
                and "probe_key" in text
                and "'probe_key'" not in text
                and '\\"probe_key' not in text
            ):
                return style
        return None

    @cached_property
    def _shows_results(self) -> bool:
        style = self._call_style
        return style is not None and "probe_result" in self._trial(
            [_USER, style.apply(_CALL), _RESULT, _REPLY], [_TOOL]
        )

    @cached_property
    def _dropped_reasoning_keys(self) -> list[str]:
        keys = ("reasoning_content", "thinking")
        return [key for key in keys if "probe_thought" not in self._trial([_USER, _REPLY | {key: "probe_thought"}])]

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self._trial([_USER, _REPLY], [_TOOL])

    @cached_property
    def _shows_system(self) -> bool:
        return "probe_system" in self._trial([{"role": "system", "content": "probe_system"}, _USER, _REPLY])


@lru_cache(maxsize=4)
def _with_fixed_time(source: str, now: datetime) -> str:
    """Some templates print today's date, which must not change under a run that is resumed."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: _json(now.strftime(call[2])), source)


def _tools_into_system(conversation: Conversation) -> Conversation:
    listing = "\n".join(["You can call these tools:", "<tools>", *map(_json, conversation.tools or ()), "</tools>"])
    first, *rest = conversation.messages
    if first["role"] != "system":
        return one_turn("system", listing) + replace(conversation, tools=None)
    return Conversation([first | {"content": f"{first['content']}\n\n{listing}"}, *rest], conversation.learned)


def _system_into_user(conversation: Conversation) -> Conversation:
    system, first, *rest = conversation.messages
    if first["role"] != "user":
        return replace(conversation, messages=[system | {"role": "user"}, first, *rest])
    joined = first | {"content": f"{system['content']}\n\n{first['content']}"}
    return Conversation([joined, *rest], conversation.learned[1:], conversation.tools)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
