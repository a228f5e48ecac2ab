"""Converts a conversation's stored turns into chat messages in OpenAI's form."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from lora_ops.data.images import MARK
from mlkit_core.store.conversations import StoredTurn
from session_ops.backends.interface import ToolCall
from session_ops.commands.results import Turn

Message = dict[str, Any]


def turn_of(stored: StoredTurn) -> Turn:
    """Return a stored turn as `session show` gives it."""
    fields = stored.result | {
        "turn": stored.number,
        "prompt": stored.prompt,
        "images": len(stored.images),
        "image_uris": stored.images,
        "tool_results": stored.tool_results,
        "reply": stored.result["text"],
    }
    return Turn.model_validate(fields)


def messages_of(turns: Sequence[Turn]) -> list[list[Message]]:
    """Return the messages of each turn: the prompt or the tool results, and then the reply."""
    messages = []
    previous_calls: Sequence[ToolCall] = []
    for turn in turns:
        inputs = input_messages(turn.prompt, turn.image_uris, turn.tool_results, previous_calls)
        messages.append([*inputs, _assistant_message(turn)])
        previous_calls = turn.tool_calls
    return messages


def input_messages(
    prompt: str, images: Sequence[str], tool_results: Sequence[str], calls: Sequence[ToolCall]
) -> list[Message]:
    """Return the messages that open a turn: the user's prompt, or the result of each of the previous turn's `calls`."""
    if not tool_results:
        return [{"role": "user", "content": _with_images(prompt, images) if images else prompt}]
    if not calls:  # A page of a transcript may begin after the turn that made the calls.
        return [{"role": "tool", "content": result} for result in tool_results]
    return [
        {"role": "tool", "content": result, "name": call.name, "tool_call_id": call.id}
        for result, call in zip(tool_results, calls, strict=True)
    ]


def _with_images(prompt: str, images: Sequence[str]) -> list[dict[str, Any]]:
    """Return a prompt as parts. Its images come first, unless it marks a place for each of them."""
    marked = prompt if prompt.count(MARK) == len(images) else MARK * len(images) + prompt
    parts: list[dict[str, Any]] = []
    for text, uri in zip_longest(marked.split(MARK, len(images)), images):
        if text:
            parts.append({"type": "text", "text": text})
        if uri:
            parts.append({"type": "image_url", "image_url": {"url": uri}})
    return parts


def _assistant_message(turn: Turn) -> Message:
    message: Message = {"role": "assistant", "content": turn.reply}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": call.model_dump(exclude={"id"})} for call in turn.tool_calls
        ]
    return message
