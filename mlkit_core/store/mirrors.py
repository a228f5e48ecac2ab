"""How much of each run a ClearML server has. A run is mirrored to one server at a time."""

from collections.abc import Iterable
from typing import NamedTuple

from mlkit_core.store.database import transaction
from mlkit_core.store.history import LogEntry, MetricPoint


class Mirror(NamedTuple):
    task_id: str
    model_id: str | None = None
    state: str | None = None
    """The run's status and parameters as they were last sent."""


def find_mirror(run_id: str, server: str) -> Mirror | None:
    with transaction() as db:
        query = "SELECT task_id, model_id, state FROM mirrors WHERE run_id = ? AND server = ?"
        row = db.execute(query, (run_id, server)).fetchone()
    return Mirror(*row) if row else None


def start_mirror(run_id: str, server: str, task_id: str) -> Mirror:
    """Link the run to a task that has none of it yet. A task that it is linked to already has only changed address."""
    with transaction() as db:
        if not db.execute(
            "UPDATE mirrors SET server = ? WHERE run_id = ? AND task_id = ?", (server, run_id, task_id)
        ).rowcount:
            db.execute(
                "INSERT OR REPLACE INTO mirrors (run_id, server, task_id) VALUES (?, ?, ?)", (run_id, server, task_id)
            )
            db.execute("UPDATE metrics SET sent = 0 WHERE run_id = ?", (run_id,))
            db.execute("UPDATE logs SET sent = 0 WHERE run_id = ?", (run_id,))
        return Mirror(
            *db.execute("SELECT task_id, model_id, state FROM mirrors WHERE run_id = ?", (run_id,)).fetchone()
        )


def update_mirror(run_id: str, model_id: str | None = None, state: str | None = None) -> None:
    with transaction() as db:
        query = "UPDATE mirrors SET model_id = coalesce(?, model_id), state = coalesce(?, state) WHERE run_id = ?"
        db.execute(query, (model_id, state, run_id))


def mark_points_sent(run_id: str, points: Iterable[MetricPoint]) -> None:
    # Matching on the time spares a point that a resumed run has written again meanwhile.
    with transaction() as db:
        db.executemany(
            "UPDATE metrics SET sent = 1 WHERE run_id = ? AND metric = ? AND variant = ? AND step = ? AND time = ?",
            [(run_id, point.metric, point.variant, point.step, point.time) for point in points],
        )


def mark_log_sent(entries: Iterable[LogEntry]) -> None:
    with transaction() as db:
        db.executemany("UPDATE logs SET sent = 1 WHERE id = ?", [(entry.id,) for entry in entries])
