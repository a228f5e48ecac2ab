"""Stores what runs report: the points of their metrics, a summary of each series, and their logs."""

import math
import sqlite3
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlkit_core.store.database import transaction

Series = tuple[str, str]
"""A series is a metric and its variant, such as ("loss", "train")."""
# ClearML files a value that has no step under this metric and this step, and so does this store.
SINGLE_VALUES = "Summary"
SINGLE_STEP = -(2**31)


class MetricPoint(NamedTuple):
    """The value of one series at one step."""

    metric: str
    variant: str
    step: int
    value: float | None
    time: float


class LogEntry(NamedTuple):
    """One message in a run's log, which may have several lines."""

    id: int
    level: str
    text: str
    time: float


def add_points(db: sqlite3.Connection, run_id: str, step: int, values: Mapping[Series, float]) -> None:
    """Store one step's value of each series, replacing any earlier one. A value that is not finite becomes NULL.

    A trigger keeps the summaries up to date as long as points are only added, in the order of their steps.
    """
    now = time.time()
    keys = [(run_id, metric, variant, step) for metric, variant in values]
    replaced = db.executemany("DELETE FROM metrics WHERE run_id = ? AND metric = ? AND variant = ? AND step = ?", keys)
    points = []
    for key, value in zip(keys, values.values(), strict=True):
        stored_value = value if math.isfinite(value) else None
        points.append((*key, stored_value, now))
    db.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?, 0)", points)

    later_point = "SELECT 1 FROM series WHERE run_id = ? AND metric = ? AND variant = ? AND last_step > ?"
    is_out_of_order = any(db.execute(later_point, key).fetchone() for key in keys)
    if replaced.rowcount > 0 or is_out_of_order:
        _summarize_again(db, run_id)


def forget_after(run_id: str, step: int) -> None:
    """Delete a run's points after `step`."""
    with transaction() as db:
        if db.execute("DELETE FROM metrics WHERE run_id = ? AND step > ?", (run_id, step)).rowcount:
            _summarize_again(db, run_id)


def copy_points(from_run: str, to_run: str, last_step: int) -> None:
    """Give one run a copy of another's points, up to and including `last_step`."""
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
    """Return the last, lowest and highest value of each of a run's series, as rows of the `series` table."""
    with transaction() as db:
        return db.execute("SELECT * FROM series WHERE run_id = ? ORDER BY metric, variant", (run_id,)).fetchall()


def curves(run_id: str, metric: str) -> dict[str, list[tuple[int, float | None]]]:
    """Return the steps and values of each variant of a metric."""
    query = "SELECT step, value FROM metrics WHERE run_id = ? AND metric = ? AND variant = ? ORDER BY step"
    with transaction() as db:
        db.row_factory = None  # The points come as plain tuples.
        variants = db.execute("SELECT variant FROM series WHERE run_id = ? AND metric = ?", (run_id, metric)).fetchall()
        return {variant: db.execute(query, (run_id, metric, variant)).fetchall() for (variant,) in variants}


def points_after(run_id: str, last_steps: Mapping[Series, int]) -> list[MetricPoint]:
    """Return the points of each curve after its step in `last_steps`, or all of them if it has none, in step order."""
    query = "SELECT metric, variant, step, value, time FROM metrics"
    query += " WHERE run_id = ? AND metric = ? AND variant = ? AND step > ?"
    points = []
    with transaction() as db:
        for metric, variant in db.execute("SELECT metric, variant FROM series WHERE run_id = ?", (run_id,)).fetchall():
            last_step = last_steps.get((metric, variant), SINGLE_STEP)
            points += [MetricPoint(*row) for row in db.execute(query, (run_id, metric, variant, last_step))]
    return sorted(points, key=lambda point: point.step)


def single_values(run_id: str) -> dict[str, float]:
    """Return the figures that a finished run has reported without a step, by their names."""
    query = "SELECT variant, value FROM metrics WHERE run_id = ? AND metric = ? AND value NOT NULL"
    with transaction() as db:
        return dict(db.execute(query, (run_id, SINGLE_VALUES)).fetchall())


def unsent_points(run_id: str, limit: int) -> list[MetricPoint]:
    """Return up to `limit` of a run's points that ClearML does not have yet."""
    with transaction() as db:
        query = "SELECT metric, variant, step, value, time FROM metrics WHERE run_id = ? AND NOT sent LIMIT ?"
        return [MetricPoint(*row) for row in db.execute(query, (run_id, limit))]


def unsent_log(run_id: str, limit: int) -> list[LogEntry]:
    """Return the first `limit` of a run's log entries that ClearML does not have yet."""
    with transaction() as db:
        query = "SELECT id, level, text, time FROM logs WHERE run_id = ? AND NOT sent ORDER BY id LIMIT ?"
        return [LogEntry(*row) for row in db.execute(query, (run_id, limit))]


def log_from_end(run_id: str) -> Iterator[LogEntry]:
    """Yield a run's log entries, the newest first."""
    with transaction() as db:
        rows = db.execute("SELECT id, level, text, time FROM logs WHERE run_id = ? ORDER BY id DESC", (run_id,))
        yield from (LogEntry(*row) for row in rows)
