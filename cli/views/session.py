"""Formats the results of the `session` commands."""

import json
from typing import Any

import click

from mlkit_core.text import printable
from mlkit_core.units import counted
from session_ops.backends.interface import ToolCall
from session_ops.commands import results
from session_ops.commands.turns import messages_of

from .tables import paged, records, render, render_jsonl, render_rest, rows_of, table


@render.register
def _generated(result: results.Generated) -> str:
    reply = _reply_text(result.text, result.tool_calls)
    if result.base is None:
        return printable(reply)
    base_reply = _reply_text(result.base.text, result.base.tool_calls)
    return _dialogue([("base model", base_reply), ("with the adapter", reply)])


@render_rest.register
def _after_streaming(result: results.Generated) -> str:
    return printable(_reply_text("", result.tool_calls))


def _reply_text(text: str, calls: list[ToolCall]) -> str:
    """Return a reply's text, followed by a line for each of its tool calls."""
    lines = [text] if text else []
    for call in calls:
        lines.append(f"tool call: {call.name}({json.dumps(call.arguments, ensure_ascii=False)})")
    return "\n".join(lines)


@render.register
def _transcript(result: results.Transcript) -> str:
    heading = f"{result.session_id}: {result.model}"
    if result.adapter:
        heading += f" with {result.adapter}"
    messages = [("system", result.system)] if result.system else []
    for turn in result.items:
        if turn.tool_results:
            messages += [("tool", text) for text in turn.tool_results]
        else:
            messages.append(
                ("user", f"[{counted(turn.images, 'image')}] {turn.prompt}" if turn.images else turn.prompt)
            )
        if turn.reasoning:
            messages.append(("reasoning", turn.reasoning))
        messages.append(("assistant", _reply_text(turn.reply, turn.tool_calls)))
    return paged(result, "turn", f"{printable(heading)}\n\n{_dialogue(messages)}")


@render_jsonl.register
def _training_row(result: results.Transcript) -> str:
    """Return the conversation as one row of a chat data file, or nothing if it has no turns."""
    if not result.items:
        return ""
    messages: list[Any] = [{"role": "system", "content": result.system}] if result.system else []
    for turn_messages in messages_of(result.items):
        messages += turn_messages
    row = {"messages": messages}
    if result.tools:
        row["tools"] = result.tools
    return json.dumps(row)


def _dialogue(messages: list[tuple[str, str]]) -> str:
    """Return each message under its speaker's name in bold."""
    return "\n\n".join(f"{click.style(f'{speaker}:', bold=True)}\n{printable(text)}" for speaker, text in messages)


@render.register
def _sessions(page: results.SessionPage) -> str:
    rows = [(each.session_id[:8], each.model, each.adapter, each.turns, each.expires) for each in page.items]
    return paged(page, "conversation", table(rows, ("id", "model", "adapter", "turns", "expires"), shrink=(1, 2)))


@rows_of.register
def _session_rows(page: results.SessionPage) -> list[list[Any]]:
    return records(page.items, list(results.Session.model_fields))


@render.register
def _usable_models(page: results.UsableModelPage) -> str:
    rows = [(each.name, each.kind, each.url or each.adapter or each.model) for each in page.items]
    return paged(page, "model", table(rows, ("name", "kind", "where"), shrink=(2,)))


@rows_of.register
def _usable_model_rows(page: results.UsableModelPage) -> list[list[Any]]:
    return records(page.items, list(results.UsableModel.model_fields))
