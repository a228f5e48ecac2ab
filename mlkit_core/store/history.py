"""What runs reported: their points, a summary of each series, and their logs."""

import math
import sqlite3
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlkit_core.store.database import transaction

Series = tuple[str, str]
"""A metric and its variant, such as ("loss", "train")."""
SINGLE_VALUES, SINGLE_STEP = "Summary", -(2**31)
"""The metric and the step that ClearML files a value without a step under. So does this store."""


class MetricPoint(NamedTuple):
    metric: str
    variant: str
    step: int
    value: float | None
    time: float


class LogEntry(NamedTuple):
    id: int
    level: str
    text: str
    time: float


def add_points(db: sqlite3.Connection, run_id: str, step: int, values: Mapping[Series, float]) -> None:
    """A trigger keeps the series' summaries up to date."""
    keys, now = [(run_id, *series, step) for series in values], time.time()
    replaced = db.executemany("DELETE FROM metrics WHERE run_id = ? AND metric = ? AND variant = ? AND step = ?", keys)
    if replaced.rowcount > 0:
        _summarize_again(db, run_id)
    finite = (value if math.isfinite(value) else None for value in values.values())
    db.executemany(
        "INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?, 0)",
        [(*key, each, now) for key, each in zip(keys, finite, strict=True)],
    )


def forget_after(run_id: str, step: int) -> None:
    with transaction() as db:
        if db.execute("DELETE FROM metrics WHERE run_id = ? AND step > ?", (run_id, step)).rowcount:
            _summarize_again(db, run_id)


def copy_points(from_run: str, to_run: str, last_step: int) -> None:
    with transaction() as db:
        db.execute(
            "INSERT INTO metrics SELECT ?, metric, variant, step, value, time, 0 FROM metrics"
            " WHERE run_id = ? AND step BETWEEN 0 AND ?",
            (to_run, from_run, last_step),
        )


def _summarize_again(db: sqlite3.Connection, run_id: str) -> None:
    db.execute("DELETE FROM series WHERE run_id = ?", (run_id,))
    db.execute("INSERT INTO series SELECT * FROM series_from_points WHERE run_id = ?", (run_id,))


def summaries(run_id: str) -> list[sqlite3.Row]:
    with transaction() as db:
        return db.execute("SELECT * FROM series WHERE run_id = ? ORDER BY metric, variant", (run_id,)).fetchall()


def curves(run_id: str, metric: str) -> dict[str, list[tuple[int, float | None]]]:
    """Each variant's steps and values."""
    with transaction() as db:
        db.row_factory, query = None, "FROM metrics WHERE run_id = ? AND metric = ? AND variant = ? ORDER BY step"
        variants = db.execute("SELECT variant FROM series WHERE run_id = ? AND metric = ?", (run_id, metric)).fetchall()
        return {
            name: db.execute(f"SELECT step, value {query}", (run_id, metric, name)).fetchall() for (name,) in variants
        }


def unsent_points(run_id: str, limit: int) -> list[MetricPoint]:
    with transaction() as db:
        query = "SELECT metric, variant, step, value, time FROM metrics WHERE run_id = ? AND NOT sent LIMIT ?"
        return [MetricPoint(*row) for row in db.execute(query, (run_id, limit))]


def unsent_log(run_id: str, limit: int) -> list[LogEntry]:
    with transaction() as db:
        query = "SELECT id, level, text, time FROM logs WHERE run_id = ? AND NOT sent ORDER BY id LIMIT ?"
        return [LogEntry(*row) for row in db.execute(query, (run_id, limit))]


def log_from_end(run_id: str) -> Iterator[LogEntry]:
    with transaction() as db:
        rows = db.execute("SELECT id, level, text, time FROM logs WHERE run_id = ? ORDER BY id DESC", (run_id,))
        yield from (LogEntry(*row) for row in rows)
