"""Runs a chat template, and holds the messages of the probes with which mlkit finds out what a template does."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from lora_ops.chat.images import expand_marks
from lora_ops.data.message_images import as_parts, images_of
from lora_ops.data.messages import Message
from lora_ops.data.records import InvalidRow
from mlkit_core.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tools = list[Any] | None
"""These are tool definitions in OpenAI's form, as `apply_chat_template` takes them."""

_STRFTIME_NOW_CALL = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>.*?)(?P=quote)\s*\)""")

# Probes are made of the messages below. Their texts begin with "probe_", so that they can be found in a rendering.
USER: Message = {"role": "user", "content": "probe_question"}
REPLY: Message = {"role": "assistant", "content": "probe_answer"}
REASONED_REPLY: Message = REPLY | {"reasoning_content": "probe_thought"}
SYSTEM: Message = {"role": "system", "content": "probe_system"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool", "parameters": _PARAMETERS}}]


def probe_calls(count: int = 1) -> Message:
    """Return a reply that calls the tools probe_call_1, probe_call_2 and so on, and has no text."""
    calls = [
        {
            "id": f"call0000{number}",
            "type": "function",
            "function": {"name": f"probe_call_{number}", "arguments": {"probe_key": "v"}},
        }
        for number in range(1, count + 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def probe_result() -> Message:
    """Return the tool's answer to the first call of `probe_calls`."""
    return {"role": "tool", "content": "probe_result_1", "name": "probe_call_1", "tool_call_id": "call00001"}


class Renderer:
    """Renders chats with a given template, whichever one the tokenizer has."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", sources: dict[str, str], now: datetime) -> None:
        """Take the templates' Jinja by name, of which most models have only "default", and the time they are to see."""
        self._tokenizer = tokenizer
        self._sources = {name: _with_fixed_time(source, now) for name, source in sources.items()}
        self._variables: Mapping[str, Any] = {}
        self.takes_only_parts = False
        if "image" in sources["default"] and USER["content"] not in self.try_render([USER]):
            # Some templates for images silently drop a message's text unless it is a list of parts.
            self.takes_only_parts = True

    def with_variables(self, variables: Mapping[str, Any]) -> "Renderer":
        """Return a renderer that gives these variables to the template whenever it renders."""
        renderer = copy.copy(self)
        renderer._variables = variables
        return renderer

    def render(self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        """Return the chat as text. Raise InvalidRow if the template refuses it."""
        template_name = "tool_use" if tools and "tool_use" in self._sources else "default"
        images = images_of(messages)
        if images or self.takes_only_parts:
            messages = list(map(self._with_parts, messages))
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=self._sources[template_name],
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRow(f"the chat template refuses the row ({first_line(error)})") from error
        return expand_marks(str(text), images) if images else str(text)

    def try_render(self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        """Return the chat as text, or "" if the template refuses it."""
        try:
            return self.render(messages, tools, add_generation_prompt)
        except InvalidRow:
            return ""

    def _with_parts(self, message: Message) -> Message:
        if "images" in message or self.takes_only_parts:
            return as_parts(message, lambda image: {"type": "image"})
        return message


def _with_fixed_time(source: str, now: datetime) -> str:
    """Replace each call of `strftime_now` in a template with its result, so that a resumed run sees the same date."""

    def as_literal(call: re.Match[str]) -> str:
        return json.dumps(now.strftime(call["format"]), ensure_ascii=False)

    return _STRFTIME_NOW_CALL.sub(as_literal, source)
