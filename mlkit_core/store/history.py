"""Reading what runs reported."""

from typing import Literal, NamedTuple

from mlkit_core.store.database import transaction
from mlkit_core.store.runs import Series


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


def metric_points(run_id: str, unsent: int | None = None) -> list[MetricPoint]:
    """By series and step. With `unsent`, at most that many of the points that no server has yet."""
    with transaction() as db:
        rows = db.execute(
            "SELECT metric, variant, step, value, time FROM metrics WHERE run_id = ? AND (? OR NOT sent)"
            " ORDER BY metric, variant, step LIMIT ?",
            (run_id, unsent is None, unsent or -1),
        )
        return [MetricPoint(*row) for row in rows]


def log_entries(run_id: str, unsent: int | None = None) -> list[LogEntry]:
    with transaction() as db:
        rows = db.execute(
            "SELECT id, level, text, time FROM logs WHERE run_id = ? AND (? OR NOT sent) ORDER BY id LIMIT ?",
            (run_id, unsent is None, unsent or -1),
        )
        return [LogEntry(*row) for row in rows]


def figure_by_run(series: Series, aggregate: Literal["last", "min", "max"]) -> dict[str, float | None]:
    # Beside max(step), SQLite takes a bare column from the row that has that step.
    columns = {"last": "value, max(step)", "min": "min(value)", "max": "max(value)"}[aggregate]
    with transaction() as db:
        rows = db.execute(
            f"SELECT run_id, {columns} FROM metrics WHERE metric = ? AND variant = ? GROUP BY run_id", series
        )
        return {row[0]: row[1] for row in rows}
