"""Reads a list of messages, as OpenAI, ShareGPT, LlamaFactory or ms-swift writes it, into a Conversation.

A *raw message* is an object as the file has it. Its keys are compared as `column_key` spells them.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from lora_ops.data.images import MARK, ImageSource
from lora_ops.data.media import refuse_media_keys
from lora_ops.data.message_images import OpenPlace, is_image_part, source_of_part
from lora_ops.data.messages import REASONING_KEYS, Conversation, Message, as_text, join_reasoning
from lora_ops.data.records import MAX_MESSAGES, InvalidRow, column_key, describe_type, parsed
from mlkit_core.text import shortened

_TOOL_CALL_SPEAKERS = ("functioncall", "toolcall")
"""The content of a message from one of these is a tool call."""
_ROLE_OF_SPEAKER = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *_TOOL_CALL_SPEAKERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "functionresponse", "toolresponse"), "tool"),
}
_COPIED_KEYS = {"name": "name", "toolcallid": "tool_call_id"}
"""These are handed on to the chat template, under the names that it knows."""
_LEARN_KEYS = (
    "weight",
    "loss",
    "lossmask",
    "lossweight",
    "lossscale",
    "train",
    "training",
    "trainable",
    "learn",
    "label",
)
"""OpenAI, Mistral, Axolotl, ms-swift, Fireworks and others set one of these to false on a reply not to be learned."""
_MASK_KEY = "masked"
"""torchtune sets this to true on a reply that is not to be learned."""
_KNOWN_KEYS = {"role", "from", "content", "value", "toolcalls", "functioncall", "id", _MASK_KEY, *_COPIED_KEYS}
_KNOWN_REPLY_KEYS = {column_key(key) for key in REASONING_KEYS}


def read_messages(value: Any, column: str) -> Conversation:
    """Read a list of raw messages, or such a list as JSON text, and work out which replies are to be learned.

    A reply is learned unless it is empty or one of its keys excludes it. `column` names the list in errors.
    """
    raw_messages = parsed(value, column)
    if not isinstance(raw_messages, list):
        raise InvalidRow(f"{column} is {describe_type(raw_messages)}, not a list of messages")
    if len(raw_messages) > MAX_MESSAGES:
        raise InvalidRow(f"the row has more than the limit of {MAX_MESSAGES:,} messages")

    messages: list[Message] = []
    learned: list[bool] = []
    exclusion_keys: set[str] = set()
    unread_keys: set[str] = set()
    is_excluded = False
    for number, raw in enumerate(raw_messages, start=1):
        try:
            message = _read_message(raw)
        except InvalidRow as problem:
            raise InvalidRow(f"in message {number}, {problem}") from None
        is_reply = message["role"] == "assistant"
        excluding, unread = _classify_extra_keys(raw, is_reply)
        exclusion_keys.update(excluding)
        unread_keys.update(unread)

        if _continues_reply(raw, messages):
            reply = messages[-1]
            reply["tool_calls"] = reply.get("tool_calls", []) + message.get("tool_calls", [])
            is_excluded = is_excluded or bool(excluding)
            learned[-1] = not is_excluded
        else:
            is_excluded = bool(excluding)
            messages.append(message)
            learned.append(is_reply and not is_excluded and _says_something(message))

    chat = Conversation(messages, learned)
    if exclusion_keys or unread_keys:
        return replace(chat, exclusion_keys=frozenset(exclusion_keys), unread_keys=frozenset(unread_keys))
    return chat


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message


def _continues_reply(raw: dict[str, Any], earlier: list[Message]) -> bool:
    """Return whether a message belongs to the reply before it, as each tool call in ms-swift's data does."""
    return raw.get("role") == "tool_call" and bool(earlier) and earlier[-1]["role"] == "assistant"


def _classify_extra_keys(raw: dict[str, Any], is_reply: bool) -> tuple[list[str], list[str]]:
    """Return the keys of a raw message that exclude it from the loss, and the keys that mlkit makes no use of."""
    excluding = []
    unread = []
    for name, value in raw.items():
        if name in ("role", "content") or value is None:
            continue
        key = column_key(name)
        if is_reply and _excludes_reply(key, value):
            excluding.append(name)
        elif not _is_honoured(key, value, is_reply):
            unread.append(name)
    return excluding, unread


def _excludes_reply(key: str, value: Any) -> bool:
    if key in _LEARN_KEYS:
        return _is_false(value)
    return key == _MASK_KEY and not _is_false(value)


def _is_honoured(key: str, value: Any, is_reply: bool) -> bool:
    """Return whether a key is used, or only asks for what mlkit does anyway. A weight of 0.5 is neither."""
    if key in _LEARN_KEYS:
        return value in (True, 1, "1", "true") if is_reply else _is_false(value)
    return key in _KNOWN_KEYS or (is_reply and key in _KNOWN_REPLY_KEYS)


def _is_false(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in ("false", "no", "0", "0.0")
    return value in (False, 0)


def _read_message(raw: Any) -> Message:
    """Convert one raw message to the form that chat templates take."""
    if not isinstance(raw, dict):
        raise InvalidRow(f"there is {describe_type(raw)} instead of an object")
    values = {column_key(name): value for name, value in raw.items()}
    speaker = as_text(values.get("role", values.get("from")), "the role")
    role = _ROLE_OF_SPEAKER.get(column_key(speaker))
    if role is None:
        raise InvalidRow(f"the role is {shortened(speaker)!r}, not system, user, assistant or tool")
    refuse_media_keys(raw)
    is_reply = role == "assistant"

    content = values.get("content", values.get("value"))
    raw_calls = values.get("toolcalls") or values.get("functioncall")
    if column_key(speaker) in _TOOL_CALL_SPEAKERS:
        raw_calls = content
        content = None
    reasoning_texts = [as_text(values.get(column_key(key)), key) for key in REASONING_KEYS] if is_reply else []
    has_content_key = "content" in values or "value" in values
    is_empty_reply = is_reply and len(values) == 1
    if not (has_content_key or raw_calls or is_empty_reply):
        raise InvalidRow(f"there is no content, only {', '.join(raw)}")

    parts = _read_content(content)
    if not is_reply and (parts.reasoning or parts.calls):
        raise InvalidRow("there is reasoning or a tool call, which only a reply can have")
    message: Message = {"role": role, "content": "".join(parts.texts)}
    for key, name in _COPIED_KEYS.items():
        if values.get(key):
            message[name] = as_text(values[key], name)
    if parts.images:
        message["images"] = _checked_images(parts.images, message)
    if calls := _read_calls(raw_calls, parts.calls):
        message["tool_calls"] = calls
    if reasoning := join_reasoning(reasoning_texts + parts.reasoning):
        message["reasoning_content"] = reasoning
    return message


def _checked_images(images: list[ImageSource | OpenPlace], message: Message) -> list[ImageSource | OpenPlace]:
    if message["role"] != "user":
        raise InvalidRow("there is an image, which only a user's message can have")
    if message["content"].count(MARK) != len(images):
        raise InvalidRow(f"there is a part for an image, and also {MARK} in the text. Keep only one of them")
    return images


class _ContentParts(NamedTuple):
    """These are the parts of one message's content, sorted by kind."""

    texts: list[str]
    reasoning: list[str]
    calls: list[Any]
    images: list[ImageSource | OpenPlace]
    """The texts have a mark for each."""


def _read_content(content: Any) -> _ContentParts:
    """Sort a message's content by kind. OpenAI puts a part's text under `text`, and LlamaFactory under `value`."""
    if not isinstance(content, list):
        return _ContentParts([as_text(content, "the content")], [], [], [])
    parts = _ContentParts([], [], [], [])
    for part in content:
        if not isinstance(part, dict):
            parts.texts.append(as_text(part, "a part of the content"))
            continue
        if is_image_part(part):
            parts.texts.append(MARK)
            parts.images.append(source_of_part(part))
            continue
        refuse_media_keys(part)
        kind = part.get("type")
        value = part.get("text")
        if value is None and kind in ("text", "reasoning", "tool_call"):
            value = part.get("value")
        if kind == "tool_call":
            parts.calls.append(parsed(value, "a tool call"))
        elif not isinstance(value, str):
            raise InvalidRow(f"a part of the content is of type {kind}, and has no text")
        elif kind in ("reasoning", "thinking"):
            parts.reasoning.append(value)
        else:
            parts.texts.append(value)
    return parts


def _read_calls(raw_calls: Any, calls_in_content: Iterable[Any]) -> list[dict[str, Any]]:
    """Return a message's tool calls. `raw_calls` is one call or a list of them, and may be JSON text."""
    calls = parsed(raw_calls, "tool_calls") or []
    if not isinstance(calls, list):
        calls = [calls]
    return [_read_call(call) for call in (*calls, *calls_in_content)]


def _read_call(call: Any) -> dict[str, Any]:
    """Convert a tool call to OpenAI's form, but with its arguments as an object and not as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRow("a tool call has no function name")
    arguments = parsed(function.get("arguments"), "the arguments of a tool call") or {}
    if not isinstance(arguments, dict):
        raise InvalidRow(f"the arguments of a tool call are {describe_type(arguments)}, not an object")
    call_id = {"id": call["id"]} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
