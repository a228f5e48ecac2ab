"""Views of the `session` results."""

import json
from typing import Any

import click

from mlkit_core.text import printable
from session_ops.backends.interface import ToolCall
from session_ops.commands import results
from session_ops.commands.turns import messages_of

from .tables import paged, records, render, render_jsonl, render_rest, rows_of, table


@render.register
def _generated(result: results.Generated) -> str:
    if result.base is None:
        return printable(_spoken(result.text, result.tool_calls))
    replies = (("base model", result.base), ("with the adapter", result))
    return _dialogue([(speaker, _spoken(reply.text, reply.tool_calls)) for speaker, reply in replies])


@render_rest.register
def _after_streaming(result: results.Generated) -> str:
    return printable(_spoken("", result.tool_calls))


def _spoken(text: str, calls: list[ToolCall]) -> str:
    lines = (f"tool call: {call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in calls)
    return "\n".join(filter(None, [text, *lines]))


@render.register
def _transcript(result: results.Transcript) -> str:
    about = f"{result.session_id}: {result.model}" + (f" with {result.adapter}" if result.adapter else "")
    lines = [("system", result.system)] if result.system else []
    for turn in result.items:
        lines += [("tool", text) for text in turn.tool_results] or [("user", turn.prompt)]
        lines += [("reasoning", turn.reasoning)] if turn.reasoning else []
        lines.append(("assistant", _spoken(turn.reply, turn.tool_calls)))
    return paged(result, "turn", f"{printable(about)}\n\n{_dialogue(lines)}")


@render_jsonl.register
def _training_row(result: results.Transcript) -> str:
    system = [{"role": "system", "content": result.system}] if result.system else []
    row = {"messages": system + [message for turn in messages_of(result.items) for message in turn]}
    return json.dumps(row | ({"tools": result.tools} if result.tools else {})) if result.items else ""


def _dialogue(messages: list[tuple[str, str]]) -> str:
    return "\n\n".join(f"{click.style(f'{speaker}:', bold=True)}\n{printable(text)}" for speaker, text in messages)


@render.register
def _sessions(page: results.SessionPage) -> str:
    rows = [(each.session_id[:8], each.model, each.adapter, each.turns, each.expires) for each in page.items]
    return paged(page, "conversation", table(rows, ("id", "model", "adapter", "turns", "expires"), (1, 2)))


@rows_of.register
def _session_rows(page: results.SessionPage) -> list[list[Any]]:
    return records(page.items, list(results.Session.model_fields))


@render.register
def _usable(page: results.UsableModelPage) -> str:
    rows = [(each.name, each.kind, each.url or each.adapter or each.model) for each in page.items]
    return paged(page, "model", table(rows, ("name", "kind", "where"), (2,)))


@rows_of.register
def _usable_rows(page: results.UsableModelPage) -> list[list[Any]]:
    return records(page.items, list(results.UsableModel.model_fields))
