"""How much of each run a ClearML server has. A run is mirrored to one task at a time."""

from collections.abc import Iterable
from typing import NamedTuple

from mlkit_core.store.database import transaction
from mlkit_core.store.history import LogEntry, MetricPoint


class Link(NamedTuple):
    task_id: str
    model_id: str | None
    state: str | None
    """The run's parameters as they were last sent."""
    status: str | None
    """The status that mlkit last gave the task. If the task has another, a person changed it."""
    attempt: int | None
    """The run's attempt at that time."""


def find_link(run_id: str) -> Link | None:
    with transaction() as db:
        row = db.execute(f"SELECT {', '.join(Link._fields)} FROM mirrors WHERE run_id = ?", (run_id,)).fetchone()
    return Link(*row) if row else None


def start_link(run_id: str, server: str, task_id: str) -> Link:
    """To a task that has none of the run yet."""
    with transaction() as db:
        db.execute("DELETE FROM mirrors WHERE run_id = ? OR task_id = ?", (run_id, task_id))
        db.execute("INSERT INTO mirrors (run_id, server, task_id) VALUES (?, ?, ?)", (run_id, server, task_id))
        db.execute("UPDATE metrics SET sent = 0 WHERE run_id = ? AND sent", (run_id,))
        db.execute("UPDATE logs SET sent = 0 WHERE run_id = ?", (run_id,))
    return Link(task_id, None, None, None, None)


def save_link(run_id: str, link: Link) -> Link:
    with transaction() as db:
        query = f"UPDATE mirrors SET {', '.join(f'{name} = ?' for name in Link._fields)} WHERE run_id = ?"
        db.execute(query, (*link, run_id))
    return link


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
