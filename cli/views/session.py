"""Views of the `session` results."""

import json
from typing import Any

import click

from mlkit_core.text import printable
from session_ops.commands import results

from .tables import paged, records, render, render_jsonl, rows_of, table


@render.register
def _generated(result: results.Generated) -> str:
    if result.base is None:
        return printable(result.text)
    return _dialogue([("base model", result.base.text), ("with the adapter", result.text)])


@render.register
def _transcript(result: results.Transcript) -> str:
    about = f"{result.session_id}: {result.model}" + (f" with {result.adapter}" if result.adapter else "")
    return paged(result, "turn", f"{printable(about)}\n\n{_dialogue(_messages(result))}")


@render_jsonl.register
def _training_row(result: results.Transcript) -> str:
    messages = [{"role": role, "content": text} for role, text in _messages(result)]
    return json.dumps({"messages": messages}) if result.items else ""


def _messages(result: results.Transcript) -> list[tuple[str, str]]:
    turns = [pair for turn in result.items for pair in (("user", turn.prompt), ("assistant", turn.reply))]
    return [("system", result.system), *turns] if result.system else turns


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
