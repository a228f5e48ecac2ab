"""Formats the results of the `tasks` and `models` commands."""

from collections.abc import Sequence
from typing import Any

from clearml_ops.commands import results
from clearml_ops.commands.results import short_id
from clearml_ops.domain.entities import Artifact, Dataset, LogLine, Metric, Model, ModelDetails, Project, Task
from mlkit_core.text import printable
from mlkit_core.units import format_bytes

from .plot import draw_chart
from .tables import cell, field_table, join_sections, literal, paged, records, render, rows_of, table, verdicts

_SOURCES = {"clearml": "ClearML", "local": "the local store"}
_METRIC_COLUMNS = [name for name in Metric.model_fields if name != "curve"]


def _paged(
    page: results.TaskPage | results.ModelPage | results.ProjectPage | results.QueuePage | results.DatasetPage,
    noun: str,
    body: str,
) -> str:
    """Return a page's text with a footer that also names its source."""
    return paged(page, noun, body, f" in {_SOURCES[page.source]}")


def _name(item: Task | Model) -> str:
    """Return a task's or a model's name on one line, marked if it is archived."""
    return " ".join(item.name.split()) + (" (archived)" if item.archived else "")


@render.register
def _tasks(page: results.TaskPage) -> str:
    """List tasks with the metrics that were asked about, or without any, with when they were created."""
    metric_names = _metric_names(page)
    header = ["id", "name", "status", "project", *(metric_names or ["created"])]
    rows = []
    for task in page.items:
        last_columns: list[Any] = list(task.metrics.values()) if task.metrics else [task.created]
        rows.append([short_id(task.id), _name(task), task.status, task.project, *last_columns])
    header, *rows = _with_objectives(page, header, rows)
    return _paged(page, "task", table(rows, header, shrink=(1, 3)))


def _metric_names(page: results.TaskPage) -> list[str]:
    """Return the metrics that the listing shows. Every task in it has the same ones."""
    return list(page.items[0].metrics) if page.items else []


@rows_of.register
def _task_rows(page: results.TaskPage) -> list[list[Any]]:
    header, *rows = records(page.items, list(Task.model_fields))
    rows = [row + list(task.metrics.values()) for row, task in zip(rows, page.items, strict=True)]
    return _with_objectives(page, header + _metric_names(page), rows)


def _with_objectives(page: results.TaskPage, header: list[Any], rows: list[list[Any]]) -> list[list[Any]]:
    """Return the header and the rows, with a last column of objectives if the listing mixes unlike losses."""
    if not page.mixes_objectives:
        return [header, *rows]
    longer_rows = [[*row, task.objective] for row, task in zip(rows, page.items, strict=True)]
    return [[*header, "objective"], *longer_rows]


@render.register
def _task(task: results.TaskInfo) -> str:
    same_as_id = "local_id" if task.source == "local" else "clearml_id"
    fields = field_table(task.model_copy(update={same_as_id: None, "eval_loss": None, "final_loss": None}))
    warnings = "\n".join(printable(f"Warning: {warning}") for warning in task.warnings)
    return join_sections(fields, warnings)


@render.register
def _queues(page: results.QueuePage) -> str:
    rows = []
    for queue in page.items:
        next_tasks = [task.name for task in queue.waiting[:3]]
        rows.append((queue.name, queue.workers or None, len(queue.waiting), next_tasks))
    return _paged(page, "queue", table(rows, ("name", "workers", "waiting", "next"), shrink=(1, 3)))


@render.register
def _datasets(page: results.DatasetPage) -> str:
    header = ("id", "name", "version", "project", "status", "files", "size")
    rows = [
        (short_id(each.id), each.name, each.version, each.project, each.status, each.files, _size(each.size_bytes))
        for each in page.items
    ]
    return _paged(page, "dataset", table(rows, header, shrink=(1, 3)))


def _size(size_bytes: int | None) -> str:
    """Format a size that the server may not know."""
    return format_bytes(size_bytes) if size_bytes else cell(size_bytes)


@rows_of.register
def _dataset_rows(page: results.DatasetPage) -> list[list[Any]]:
    return records(page.items, list(Dataset.model_fields))


@render.register
def _projects(page: results.ProjectPage) -> str:
    return _paged(page, "project", "\n".join(printable(project.name) for project in page.items))


@rows_of.register
def _project_rows(page: results.ProjectPage) -> list[list[Any]]:
    return records(page.items, list(Project.model_fields))


@render.register
def _models(page: results.ModelPage) -> str:
    rows = [(short_id(model.id), _name(model), model.framework, model.project, model.created) for model in page.items]
    return _paged(page, "model", table(rows, ("id", "name", "framework", "project", "created"), shrink=(1, 3)))


@rows_of.register
def _model_rows(page: results.ModelPage) -> list[list[Any]]:
    return records(page.items, list(Model.model_fields))


@render.register
def _parameters(result: results.Parameters) -> str:
    rows = [(f"{section}/{name}", literal(value)) for section, name, value in _parameter_rows(result)[1:]]
    objects = [_configuration(name, value) for name, value in result.configurations.items()]
    return join_sections(table(rows), *objects) or "The task has no parameters."


@rows_of.register
def _parameter_rows(result: results.Parameters) -> list[list[Any]]:
    rows: list[list[Any]] = [["section", "name", "value"]]
    for section, values in result.parameters.items():
        rows += [[section, name, value] for name, value in values.items()]
    return rows


def _configuration(name: str, value: Any) -> str:
    text = value.rstrip() if isinstance(value, str) else literal(value)
    return printable(f"{name}:\n{text}")


@render.register
def _metrics(result: results.Metrics) -> str:
    rows = [(f"{metric}/{variant}", *rest) for metric, variant, *rest in records(result.metrics, _METRIC_COLUMNS)[1:]]
    summary = table(rows, ("metric", "last", "step", "min", "step", "max", "step", "points"))
    return join_sections(summary if rows else "The task has no metrics.", *_pictures(result))


@rows_of.register
def _metric_rows(result: results.Metrics) -> list[list[Any]]:
    """Return the points of the curves if the result has any, and otherwise a summary of each series."""
    if not result.charts():
        return records(result.metrics, _METRIC_COLUMNS)
    rows: list[list[Any]] = [["metric", "variant", "step", "value"]]
    for each in result.metrics:
        points: Sequence[Sequence[Any]] = each.curve or [(None, each.last_value)]
        rows += ([each.metric, each.variant, *point] for point in points)
    return rows


def _pictures(result: results.Metrics | results.Comparison) -> list[str]:
    """Return the charts drawn in characters, unless only a PNG was asked for, and a line that names any PNG."""
    sections = []
    if result.plot or not result.png:
        sections += [draw_chart(title, curves) for title, curves in result.charts().items()]
    if result.png:
        sections.append(f"Wrote {printable(result.png)}")
    return sections


@render.register
def _comparison(result: results.Comparison) -> str:
    """Show a column for each task, and a row for each parameter and metric."""
    tasks = result.tasks
    header = ["id", *(short_id(task.id) for task in tasks)]
    rows = [_field_row(result, "name"), _field_row(result, "status")]
    for name in _parameter_names(result):
        values = [literal(task.parameters[name]) if name in task.parameters else None for task in tasks]
        rows.append([name, *values])
    rows += _last_value_rows(result)
    return join_sections(table(rows, header, shrink=range(len(header))), *_pictures(result))


@rows_of.register
def _comparison_rows(result: results.Comparison) -> list[list[Any]]:
    """Return the points of the curves if the result has any, and otherwise a column for each task."""
    if result.charts():
        return _point_rows(result)
    rows = [_field_row(result, name) for name in ("id", "name", "status")]
    for name in _parameter_names(result):
        rows.append([name, *(task.parameters.get(name) for task in result.tasks)])
    return rows + _last_value_rows(result)


def _point_rows(result: results.Comparison) -> list[list[Any]]:
    rows: list[list[Any]] = [["task_id", "metric", "variant", "step", "value"]]
    for task in result.tasks:
        for series in task.metrics:
            rows += [[task.id, series.metric, series.variant, step, value] for step, value in series.curve or ()]
    return rows


def _field_row(result: results.Comparison, field: str) -> list[Any]:
    """Return a field's name, followed by its value in each task."""
    return [field, *(getattr(task, field) for task in result.tasks)]


def _parameter_names(result: results.Comparison) -> list[str]:
    return sorted({name for task in result.tasks for name in task.parameters})


def _last_value_rows(result: results.Comparison) -> list[list[Any]]:
    """Return a row for each metric that any task has: its name, and its last value in each task."""
    values_by_task = [{metric.name: metric.last_value for metric in task.metrics} for task in result.tasks]
    rows = []
    for name in sorted(set().union(*values_by_task)):
        rows.append([name, *(values.get(name) for values in values_by_task)])
    return rows


@render.register
def _log(result: results.Log) -> str:
    return "\n".join(map(_log_line, result.lines))


@render.register
def _log_line(line: LogLine) -> str:
    return printable(line.text)


@render.register
def _artifacts(result: results.Artifacts) -> str:
    rows = [(each.key, each.type, _size(each.size_bytes), each.uri) for each in result.artifacts]
    return table(rows, ("name", "type", "size", "address"), shrink=(3,)) if rows else "The task has no artifacts."


@rows_of.register
def _artifact_rows(result: results.Artifacts) -> list[list[Any]]:
    return records(result.artifacts, list(Artifact.model_fields))


@render.register
def _check(result: results.Check) -> str:
    return verdicts(result.checks)


@render.register
def _download(result: results.Download) -> str:
    return table(
        (file.path, format_bytes(file.size_bytes), "hash checked" if file.verified else "") for file in result.files
    )


@render.register
def _model_info(result: results.ModelInfo) -> str:
    if result.model:
        return _model_details(result.model)
    inputs = [f"input model\n{_model_details(model)}" for model in result.input]
    outputs = [f"output model\n{_model_details(model)}" for model in result.output]
    return join_sections(*inputs, *outputs) or "The task has no models."


def _model_details(model: ModelDetails) -> str:
    fields = field_table(model.model_copy(update={"configuration": None}))
    if not model.configuration:
        return fields
    return join_sections(fields, _configuration("configuration", model.configuration))


@render.register
def _model_files(result: results.ModelFiles) -> str:
    rows = [(role, short_id(model_id), name, url) for role, model_id, name, url in _model_file_rows(result)[1:]]
    return table(rows, ("role", "id", "name", "address")) if rows else "There are no model files."


@rows_of.register
def _model_file_rows(result: results.ModelFiles) -> list[list[Any]]:
    rows: list[list[Any]] = [["role", "id", "name", "url"]]
    rows += [["input", file.id, file.name, file.url] for file in result.input_models]
    rows += [["output", file.id, file.name, file.url] for file in result.output_models]
    return rows
