"""Translates a `Query` into SQL, so that a page of the local store costs the same however many runs it holds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from clearml_ops.domain.conditions import MetricSelector
from clearml_ops.sources.interface import Query
from mlkit_core.page import Window
from mlkit_core.store.database import transaction
from mlkit_core.store.runs import Run, end_dead_runs, select_runs

FRAMEWORK = "PyTorch"
"""Every adapter that mlkit trains is a model for this framework."""
_NO_LIMIT = -1


class _Sql(NamedTuple):
    """Holds a piece of a statement, and the values of its placeholders."""

    text: str
    values: Sequence[Any] = ()


def matching_runs(query: Query, window: Window) -> list[Run]:
    """Return one page of the runs that match, in the query's order."""
    where = _where(query)
    sort_key = _metric_value(query.sort) if isinstance(query.sort, MetricSelector) else _Sql(query.sort)
    direction = "DESC" if query.descending else "ASC"
    order = f"ORDER BY {sort_key.text} {direction}, created"
    # The inner statement picks the page's ids, so that whole runs are read for that page alone.
    page_ids = f"SELECT id FROM runs {where.text} {order} LIMIT ? OFFSET ?"
    page_values = [*where.values, *sort_key.values, window.size or _NO_LIMIT, window.start]
    return select_runs(f"WHERE id IN ({page_ids}) {order}", [*page_values, *sort_key.values])


def count_runs(query: Query) -> int:
    """Return how many runs match. Runs whose process has died are marked as failed first."""
    where = _where(query)
    end_dead_runs()
    with transaction() as db:
        return int(db.execute(f"SELECT count(*) FROM runs {where.text}", where.values).fetchone()[0])


def recorded_objectives(query: Query) -> dict[str, str | None]:
    """Return the `objective` parameter of every run that matches, by the run's id."""
    where = _where(query)
    with transaction() as db:
        rows = db.execute(f"SELECT id, json_extract(parameters, '$.objective') FROM runs {where.text}", where.values)
        return dict(rows.fetchall())


def distinct_values(column: str) -> list[str]:
    """Return every value that some run has in a column, such as "project"."""
    with transaction() as db:
        return [value for (value,) in db.execute(f"SELECT DISTINCT {column} FROM runs")]


def _where(query: Query) -> _Sql:
    """Return the WHERE clause that holds all of the query's filters."""
    filters = [*_column_filters(query), *_text_filters(query), *_metric_filters(query)]
    text = " AND ".join(each.text for each in filters)
    values = [value for each in filters for value in each.values]
    return _Sql(f"WHERE {text}", values)


def _column_filters(query: Query) -> Iterator[_Sql]:
    # Every local run is a PyTorch training task, so a query for another kind matches nothing.
    allows_training = not query.types or "training" in query.types
    allows_pytorch = not query.framework or query.framework.lower() == FRAMEWORK.lower()
    yield _Sql("?", [allows_training and allows_pytorch])

    allowed_by_column = {
        "project": query.project_ids,
        "user": query.user_ids,
        "status": query.statuses,
        "name": [query.exact_name] if query.exact_name else [],
        "id": [query.task_id] if query.task_id else [],
    }
    for column, allowed in allowed_by_column.items():
        if allowed:
            placeholders = ", ".join("?" * len(allowed))
            yield _Sql(f"{column} IN ({placeholders})", allowed)
    for tag in query.tags:
        yield _Sql("? IN (SELECT value FROM json_each(tags))", [tag])
    if query.archived != "include":
        yield _Sql("archived = ?", [query.archived == "only"])
    if query.since:
        yield _Sql("created >= ?", [query.since.timestamp()])
    if query.until:
        yield _Sql("created <= ?", [query.until.timestamp()])


def _text_filters(query: Query) -> Iterator[_Sql]:
    if query.name:
        yield _Sql("instr(casefold(name), ?)", [query.name.casefold()])
    if query.text:
        in_a_tag = "EXISTS (SELECT 1 FROM json_each(tags) WHERE instr(casefold(value), ?))"
        yield _Sql(f"(instr(casefold(name), ?) OR instr(id, ?) OR {in_a_tag})", [query.text.casefold()] * 3)


def _metric_filters(query: Query) -> Iterator[_Sql]:
    for selector in query.selectors:
        value = _metric_value(selector)
        yield _Sql(f"{value.text} IS NOT NULL", value.values)
    for condition in query.conditions:
        value = _metric_value(condition.figure)
        yield _Sql(f"{value.text} {condition.comparison} ?", [*value.values, condition.number])


def _metric_value(selector: MetricSelector) -> _Sql:
    """Return a subquery for the selected value of the current run."""
    text = f"(SELECT {selector.aggregate}_value FROM series WHERE run_id = runs.id AND metric = ? AND variant = ?)"
    return _Sql(text, selector.series)
