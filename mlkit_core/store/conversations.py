"""Stores conversations and their turns. One that has ended keeps its id, so it can be told from a mistyped id."""

import json
import sqlite3
import time
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlkit_core.errors import BadInput, NotFound
from mlkit_core.spelling import command
from mlkit_core.store.database import transaction

_SELECT = "SELECT *, (SELECT count(*) FROM turns WHERE conversation_id = id) AS turns FROM conversations "
LONGEST_TURN_SECONDS = 24 * 3600
"""An expired conversation is erased this much later, so never under a turn that is still being written."""


@dataclass(frozen=True)
class StoredSession:
    """A conversation's settings, and the number of its turns."""

    id: str
    model: str
    adapter: str | None
    local_options: dict[str, Any] | None
    """These options say how to load the model. They are None for an endpoint."""
    system: str | None
    idle_seconds: int
    created: float
    updated: float
    closed: bool
    tools: list[Any] | None
    thinking: bool | None
    turns: int


class StoredTurn(NamedTuple):
    """One prompt, or one set of tool results, and the model's reply."""

    number: int
    prompt: str
    result: dict[str, Any]
    request_id: str | None
    arguments_digest: str
    tool_results: list[str]
    images: list[str]
    """The prompt's images are kept as data URIs, so that the conversation outlives their files."""


def create(
    model: str,
    adapter: str | None,
    local_options: dict[str, Any] | None,
    system: str | None,
    idle_seconds: int,
    tools: list[Any] | None,
    thinking: bool | None,
) -> StoredSession:
    """Store a new conversation and return it. The text of conversations that expired long ago is erased."""
    conversation_id = uuid.uuid4().hex
    now = time.time()
    options = json.dumps(local_options)
    with transaction() as db:
        _erase(db, "updated + idle_seconds < ?", now - LONGEST_TURN_SECONDS)
        db.execute(
            "INSERT INTO conversations VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?)",
            (conversation_id, model, adapter, options, system, idle_seconds, now, now, json.dumps(tools), thinking),
        )
    return _find(conversation_id)


def all_open() -> list[StoredSession]:
    """Return the conversations that are neither closed nor expired, the most recently used first."""
    return _select("WHERE NOT closed AND updated + idle_seconds >= ? ORDER BY updated DESC", time.time())


def find_open(id_or_prefix: str) -> StoredSession:
    """Return the conversation whose id begins with the text. Raise if it is closed or has expired."""
    found = _find(id_or_prefix)
    if found.closed:
        raise _closed_error(found.id)
    if found.updated + found.idle_seconds < time.time():
        message = f"The conversation {found.id} expired after {found.idle_seconds:,} idle seconds."
        raise NotFound("session_expired", message, _start_again_hint())
    return found


def close(id_or_prefix: str) -> str:
    """Close a conversation, erase its text, and return its full id."""
    conversation_id = _find(id_or_prefix).id
    with transaction() as db:
        db.execute("UPDATE conversations SET closed = 1 WHERE id = ?", (conversation_id,))
        _erase(db, "id = ?", conversation_id)
    return conversation_id


def turns_of(conversation_id: str) -> list[StoredTurn]:
    """Return a conversation's turns in order."""
    with transaction() as db:
        rows = db.execute("SELECT * FROM turns WHERE conversation_id = ? ORDER BY number", (conversation_id,))
        return [
            StoredTurn(
                number, prompt, json.loads(result), request_id, digest, json.loads(tool_results), json.loads(images)
            )
            for _, number, prompt, result, request_id, digest, tool_results, images in rows
        ]


def add_turn(conversation_id: str, turn: StoredTurn) -> None:
    """Store a turn durably, in place of any with its number. Raise if the conversation was closed meanwhile."""
    with transaction(durable=True) as db:
        if not _touch(db, conversation_id):
            raise _closed_error(conversation_id)
        values = (
            conversation_id,
            turn.number,
            turn.prompt,
            json.dumps(turn.result),
            turn.request_id,
            turn.arguments_digest,
            json.dumps(turn.tool_results),
            json.dumps(turn.images),
        )
        db.execute("INSERT OR REPLACE INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)


def clear_turns(conversation_id: str) -> None:
    """Delete a conversation's turns. Its model, system prompt and tools stay."""
    with transaction(durable=True) as db:
        db.execute("DELETE FROM turns WHERE conversation_id = ?", (conversation_id,))


def touch(conversation_id: str) -> None:
    """Restart a conversation's idle time."""
    with transaction() as db:
        _touch(db, conversation_id)


def _touch(db: sqlite3.Connection, conversation_id: str) -> bool:
    """Restart a conversation's idle time, and return whether it is still open."""
    update = "UPDATE conversations SET updated = ? WHERE id = ? AND NOT closed"
    return db.execute(update, (time.time(), conversation_id)).rowcount > 0


def _erase(db: sqlite3.Connection, condition: str, value: str | float) -> None:
    """Delete the turns, system prompt and tools of the conversations that meet an SQL condition with one `?`."""
    db.execute(f"DELETE FROM turns WHERE conversation_id IN (SELECT id FROM conversations WHERE {condition})", (value,))
    db.execute(
        f"UPDATE conversations SET system = NULL, tools = NULL WHERE coalesce(system, tools) NOT NULL AND {condition}",
        (value,),
    )


def _find(id_or_prefix: str) -> StoredSession:
    found = _select("WHERE substr(id, 1, length(?1)) = ?1 LIMIT 2", id_or_prefix)
    if not found:
        raise NotFound(
            "session_not_found", f"No conversation has the id {id_or_prefix}.", f"See: {command('session list')}"
        )
    if len(found) > 1:
        raise BadInput("ambiguous_id", f"Several ids begin with {id_or_prefix}.", "Give more of the id.")
    return found[0]


def _select(clauses: str, value: str | float) -> list[StoredSession]:
    with transaction() as db:
        rows = [dict(row) for row in db.execute(_SELECT + clauses, (value,))]
    for row in rows:
        for column in ("local_options", "tools"):
            row[column] = json.loads(row[column] or "null")
    return [StoredSession(**row) for row in rows]


def _start_again_hint() -> str:
    return f"Start another with: {command('session create')}"


def _closed_error(conversation_id: str) -> NotFound:
    return NotFound("session_closed", f"The conversation {conversation_id} is closed.", _start_again_hint())
