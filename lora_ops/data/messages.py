"""Brings OpenAI and ShareGPT turns into the one form that chat templates take."""

import datetime
import decimal
from dataclasses import dataclass
from typing import Any

from lora_ops.data.records import MAX_MESSAGES, InvalidRow, column_key, kind_of, parsed
from mlkit_core.text import shortened

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "functioncall"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "functionresponse"), "tool"),
}
_PASSED_ON = {
    "name": "name",
    "toolcallid": "tool_call_id",
    "reasoningcontent": "reasoning_content",
    "thinking": "thinking",
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """Each has a role and text content. Tool calls have their arguments as objects."""
    learned: list[bool]
    """Which of the messages the loss covers."""
    tools: list[Any] | None = None

    def __add__(self, other: "Conversation") -> "Conversation":
        return Conversation(self.messages + other.messages, self.learned + other.learned, self.tools or other.tools)

    def as_context(self) -> "Conversation":
        return Conversation(self.messages, [False] * len(self.messages), self.tools)


def read_turns(value: Any, column: str) -> Conversation:
    turns = parsed(value, column)
    if not isinstance(turns, list):
        raise InvalidRow(f"{column} is {kind_of(turns)}, not a list of messages")
    if len(turns) > MAX_MESSAGES:
        raise InvalidRow(f"the row has more than the limit of {MAX_MESSAGES:,} messages")
    conversation = Conversation([], [])
    for number, turn in enumerate(turns, start=1):
        try:
            message, learned = _read_turn(turn)
        except InvalidRow as problem:
            raise InvalidRow(f"in message {number}, {problem}") from None
        conversation.messages.append(message)
        conversation.learned.append(learned)
    return conversation


def one_turn(role: str, text: str) -> Conversation:
    return Conversation([{"role": role, "content": text}], [role == "assistant" and bool(text.strip())])


def read_tools(value: Any) -> list[Any] | None:
    tools = parsed(value, "tools")
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InvalidRow("tools is not a list of objects")
    return [tool if "function" in tool or "type" in tool else {"type": "function", "function": tool} for tool in tools]


def as_text(value: Any, what: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | decimal.Decimal | datetime.date):
        return "" if value != value else str(value)  # NaN stands for a missing value
    raise InvalidRow(f"{what} is {kind_of(value)}, not text")


def _read_turn(turn: Any) -> tuple[Message, bool]:
    if not isinstance(turn, dict):
        raise InvalidRow(f"there is {kind_of(turn)} instead of an object")
    fields = {column_key(key): value for key, value in turn.items()}
    speaker = as_text(fields.get("role", fields.get("from")), "the role")
    role = _ROLES.get(column_key(speaker))
    if role is None:
        raise InvalidRow(f"the role is {shortened(speaker)!r}, not system, user, assistant or tool")
    content, calls = fields.get("content", fields.get("value")), fields.get("toolcalls") or fields.get("functioncall")
    if column_key(speaker) == "functioncall":
        content, calls = None, content
    if not calls and not fields.keys() & {"content", "value"} and (role != "assistant" or len(fields) > 1):
        raise InvalidRow(f"there is no content, only {', '.join(turn)}")

    message: Message = {"role": role, "content": _content_text(content)}
    message |= {name: as_text(fields[key], name) for key, name in _PASSED_ON.items() if fields.get(key)}
    if calls := parsed(calls, "tool_calls"):
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    says_something = bool(message["content"].strip() or calls)
    return message, role == "assistant" and says_something and fields.get("weight") not in (0, "0")


def _content_text(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "the content")
    texts = []
    for part in content:
        if isinstance(part, dict):
            if not isinstance(part.get("text"), str):
                raise InvalidRow(
                    f"a part of the content is of type {part.get('type')}, and only text can be trained on"
                )
            part = part["text"]
        texts.append(as_text(part, "a part of the content"))
    return "".join(texts)


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRow("a tool call has no function name")
    arguments = parsed(function.get("arguments"), "the arguments of a tool call") or {}
    if not isinstance(arguments, dict):
        raise InvalidRow(f"the arguments of a tool call are {kind_of(arguments)}, not an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
