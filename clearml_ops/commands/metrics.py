"""Handles `tasks metrics` and `tasks compare`, which read the metrics of one task or of several."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from clearml_ops.commands.hidden_nans import series_nan_warnings
from clearml_ops.commands.png import write_png
from clearml_ops.commands.requests import CompareRequest, MetricsRequest
from clearml_ops.commands.results import ComparedTask, Comparison, Metrics
from clearml_ops.commands.tasks import id_fields
from clearml_ops.commands.unlike_evaluations import unlike_evaluation_warnings
from clearml_ops.commands.unlike_losses import unlike_loss_warnings
from clearml_ops.domain.conditions import MetricSelector
from clearml_ops.domain.curves import downsample, summarise
from clearml_ops.domain.entities import LOCAL_ID_PREFIX, Metric
from clearml_ops.domain.objectives import depends_on_objective
from clearml_ops.sources.interface import Source, TaskRecord
from clearml_ops.sources.lookup import find_task, find_tasks, open_source, resolve_name
from clearml_ops.sources.near_matches import near_names, suggestion
from mlkit_core.errors import NotFound
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.history import SINGLE_VALUES

PLOT_POINTS = 400
NO_CURVE = 0
"""This number of curve points asks for the summary of a series alone."""


def task_metrics(request: MetricsRequest, progress: Progress) -> Metrics:
    """Return the exact summary of each of a task's series, with its curve if that was asked for."""
    source, task = find_task(request.source, request.task_id)
    _require_known_metrics(request.metrics, [task])
    curve_points = None if request.all else _curve_points(request)
    chosen = _chosen_metrics(task, request.metrics)
    metrics = exact_metrics(source, task.details.id, request.window().of(chosen), curve_points)
    result = Metrics(
        **id_fields(source, task),
        **request.counts(len(metrics), len(chosen)),
        metrics=metrics,
        png=None,
        plot=request.plot,
        warnings=progress.warn_all(series_nan_warnings(source, task.details.id, metrics)),
    )
    if request.png:
        result.png = write_png(result.charts(), request.png)
    return result


def compare_tasks(request: CompareRequest, progress: Progress) -> Comparison:
    """Return each task's metrics, and those of its parameters that are not the same in all the tasks."""
    found = _find_distinct_tasks(request)
    tasks = [task for _, task in found]
    _require_known_metrics(request.metrics, tasks)
    all_parameters = [_flat_parameters(task) for task in tasks]
    curve_points = _curve_points(request)

    compared = []
    warnings = []
    for (source, task), parameters in zip(found, all_parameters, strict=True):
        details = task.details
        metrics = _chosen_metrics(task, request.metrics)
        if curve_points != NO_CURVE:
            metrics = exact_metrics(source, details.id, metrics, curve_points)
        compared.append(
            ComparedTask(
                id=details.id,
                local_id=details.local_id,
                clearml_id=details.clearml_id,
                name=details.name,
                status=details.status,
                objective=task.objective,
                parameters=_differing_parameters(parameters, all_parameters),
                metrics=metrics,
            )
        )
        warnings += series_nan_warnings(source, details.id, metrics)
    warnings += _compared_loss_warnings(compared)
    names = [metric.name for task in compared for metric in task.metrics]
    warnings += unlike_evaluation_warnings(names, [task.id for task in compared])

    source_names = sorted({source.name for source, _ in found})
    result = Comparison(
        source="+".join(source_names), tasks=compared, png=None, plot=request.plot, warnings=progress.warn_all(warnings)
    )
    if request.png:
        result.png = write_png(result.charts(), request.png)
    return result


def exact_metrics(source: Source, task_id: str, metrics: list[Metric], curve_points: int | None) -> list[Metric]:
    """Summarise each series again from its points, and attach a curve of at most `curve_points` points.

    With `NO_CURVE` no curve is attached, and with None it has every point. The points are read because a server's own
    summaries lack the last step, and still count a value whose step was reported again.
    """
    if source.name == "local" and curve_points == NO_CURVE:
        return metrics  # The local store's summaries are exact.
    names = sorted({each.metric for each in metrics if each.metric != SINGLE_VALUES})
    curves_by_metric = {name: source.points(task_id, name) for name in names}
    exact = []
    for metric in metrics:
        curve = curves_by_metric.get(metric.metric, {}).get(metric.variant)
        if not curve:
            exact.append(metric)
            continue
        summary = summarise(metric.metric, metric.variant, curve)
        if curve_points is None:
            summary.curve = curve
        elif curve_points != NO_CURVE:
            summary.curve = downsample(curve, curve_points)
        exact.append(summary)
    return exact


def _find_distinct_tasks(request: CompareRequest) -> list[tuple[Source, TaskRecord]]:
    """Return each task with its source, in the order given. A task that was named twice comes once."""
    # Each local id may be in this store or only on the server. All other references are read from one source, at once.
    references = [resolve_name(request.source, each) for each in request.task_ids]
    local_ids = [each for each in references if each.startswith(LOCAL_ID_PREFIX)]
    others = [each for each in references if each not in local_ids]
    by_reference: dict[str, tuple[Source, TaskRecord]] = {}
    if others:
        source = open_source(request.source)
        for reference, task in zip(others, find_tasks(source, others), strict=True):
            by_reference[reference] = (source, task)
    for reference in dict.fromkeys(local_ids):
        by_reference[reference] = find_task(request.source, reference)

    by_id = {}
    for reference in references:
        source, task = by_reference[reference]
        by_id[task.details.id] = (source, task)
    return list(by_id.values())


def _flat_parameters(task: TaskRecord) -> dict[str, Any]:
    """Return the task's parameters under names such as Args/lr."""
    return {f"{section}/{name}": value for section, values in task.parameters.items() for name, value in values.items()}


def _differing_parameters(parameters: dict[str, Any], all_parameters: list[dict[str, Any]]) -> dict[str, Any]:
    """Return those of one task's parameters that some other task lacks, or has another value for."""
    differing = {}
    for name, value in parameters.items():
        if any(name not in other or other[name] != value for other in all_parameters):
            differing[name] = value
    return differing


def _compared_loss_warnings(tasks: list[ComparedTask]) -> list[str]:
    """Return a warning if a comparison sets side by side the losses or rewards of different objectives."""
    tasks_by_metric: dict[str, list[ComparedTask]] = defaultdict(list)
    for task in tasks:
        for metric in task.metrics:
            if task.objective and depends_on_objective(metric.name):
                tasks_by_metric[metric.name].append(task)

    mixed_metrics = []
    objectives = {}
    for name, tasks_with_metric in tasks_by_metric.items():
        if len({task.objective for task in tasks_with_metric}) > 1:
            mixed_metrics.append(name)
            objectives.update({task.id: task.objective for task in tasks_with_metric})
    return unlike_loss_warnings(mixed_metrics, objectives, "Compare the runs by a score of their replies instead.")


def _curve_points(request: MetricsRequest | CompareRequest) -> int:
    """Return how many points of each curve the request needs."""
    if request.points:
        return request.points
    return PLOT_POINTS if request.plot or request.png else NO_CURVE


def _chosen_metrics(task: TaskRecord, names: Sequence[str]) -> list[Metric]:
    """Return the named series, in the task's order. Without names, return all but those of the machine's load."""
    if not names:
        return [metric for metric in task.metrics if not metric.metric.startswith(":monitor:")]
    named = [metric for name in names for metric in MetricSelector(name).find(task.metrics)]
    return [metric for metric in task.metrics if metric in named]


def _require_known_metrics(names: Sequence[str], tasks: list[TaskRecord]) -> None:
    """Raise if one of the names is a metric of none of the tasks."""
    known = [metric for task in tasks for metric in task.metrics]
    for name in names:
        if not MetricSelector(name).find(known):
            near = near_names(name, sorted({metric.name for metric in known}))
            hint = suggestion(near, otherwise=f"Leave out {flag('--metric')} to see them all.")
            raise NotFound("metric_not_found", f"There is no metric {name}.", hint)
