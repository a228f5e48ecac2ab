"""A conversation's turns as chat messages."""

from collections.abc import Sequence
from typing import Any

from mlkit_core.store.conversations import StoredTurn
from session_ops.backends.interface import ToolCall
from session_ops.commands.results import Turn

Message = dict[str, Any]


def turn_of(stored: StoredTurn) -> Turn:
    facts = {"turn": stored.number, "prompt": stored.prompt, "tool_results": stored.tool_results}
    return Turn.model_validate(stored.result | facts | {"reply": stored.result["text"]})


def messages_of(turns: Sequence[Turn]) -> list[list[Message]]:
    """For each turn, what was asked and the reply."""
    calls_before = [[], *(turn.tool_calls for turn in turns)]
    pairs = zip(turns, calls_before, strict=False)
    return [[*asking(turn.prompt, turn.tool_results, calls), _reply(turn)] for turn, calls in pairs]


def asking(prompt: str, tool_results: Sequence[str], calls: Sequence[ToolCall]) -> list[Message]:
    if not tool_results:
        return [{"role": "user", "content": prompt}]
    named = [{"name": call.name, "tool_call_id": call.id} for call in calls] or [{} for _ in tool_results]
    return [{"role": "tool", "content": text, **call} for text, call in zip(tool_results, named, strict=True)]


def _reply(turn: Turn) -> Message:
    calls = [
        {"id": call.id, "type": "function", "function": call.model_dump(exclude={"id"})} for call in turn.tool_calls
    ]
    extras = {"reasoning_content": turn.reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": turn.reply} | {key: value for key, value in extras.items() if value}
