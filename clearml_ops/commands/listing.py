"""Handles the operations that list or count tasks, projects, queues and datasets."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal, get_args

from clearml_ops.commands.filters import base_query
from clearml_ops.commands.hidden_nans import ReportedValue, hidden_nan_warnings
from clearml_ops.commands.requests import (
    DatasetsRequest,
    FindExperimentRequest,
    ListTasksRequest,
    ProjectsRequest,
    SearchTasksRequest,
    StatsRequest,
)
from clearml_ops.commands.results import DatasetPage, ProjectPage, ProjectStats, QueuePage, TaskPage
from clearml_ops.commands.unlike_evaluations import unlike_evaluation_warnings
from clearml_ops.commands.unlike_losses import unlike_loss_warnings
from clearml_ops.domain.conditions import Condition, MetricSelector
from clearml_ops.domain.entities import ListedTask, Status, TaskType
from clearml_ops.domain.objectives import depends_on_objective
from clearml_ops.sources.interface import Query, Source
from clearml_ops.sources.lookup import open_source, project_ids, server_source
from mlkit_core.errors import BadInput
from mlkit_core.page import PageRequest, Window
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag


def list_tasks(request: ListTasksRequest, progress: Progress) -> TaskPage:
    """Return a page of the tasks that match, for `tasks list` and `tasks search`."""
    conditions = [Condition.parse(text) for text in request.where]
    window = request.window()
    if any(condition.needs_baseline for condition in conditions):
        message = f"{flag('--where')} can only compare a metric with a number."
        raise BadInput("bad_condition", message, f"To compare with a baseline, use {command('tasks check')}.")
    source = open_source(request.source)
    query = _task_query(source, request, conditions)
    tasks = source.list_tasks(query, window)
    total = len(tasks) if _is_only_page(tasks, window) else source.count_tasks(query)

    values = [ReportedValue(task.id, name, value) for task in tasks for name, value in task.metrics.items()]
    warnings = hidden_nan_warnings(source, values)
    warnings += unlike_evaluation_warnings([each.name for each in query.selectors], [task.id for task in tasks])
    if not total:
        warnings += _no_match_warnings(query)

    objectives = _objectives_of_matches(source, query, tasks)
    for task in tasks:
        task.objective = objectives.get(task.id)
    advice = "Narrow the list to one objective by its project, a tag or a name."
    objective_warnings = unlike_loss_warnings([selector.name for selector in query.selectors], objectives, advice)
    return TaskPage(
        **request.page(tasks, total),
        source=source.name,
        mixes_objectives=bool(objective_warnings),
        warnings=progress.warn_all(warnings + objective_warnings),
    )


def _task_query(source: Source, request: ListTasksRequest, conditions: list[Condition]) -> Query:
    sort = _parse_sort(request.sort)
    default_order = "desc" if sort in ("created", "updated") else "asc"
    return replace(
        base_query(source, request),
        text=request.query if isinstance(request, SearchTasksRequest) else None,
        statuses=request.status,
        types=request.type,
        conditions=conditions,
        sort=sort,
        descending=(request.order or default_order) == "desc",
    )


def _parse_sort(text: str) -> Literal["created", "updated", "name"] | MetricSelector:
    match text:
        case "created" | "updated" | "name":
            return text
        case _:
            return MetricSelector.parse(text)


def _is_only_page(tasks: list[ListedTask], window: Window) -> bool:
    """Return whether this is a first page that is not full, so that the tasks need not be counted again."""
    is_full = window.size is not None and len(tasks) >= window.size
    return window.start == 0 and not is_full


def _no_match_warnings(query: Query) -> list[str]:
    """Return warnings that explain an empty listing, if it sorts or filters by a metric."""
    names = [selector.name for selector in query.selectors]
    if not names:
        return []
    warnings = [f"No task matches. Tasks without {' and '.join(names)} are left out."]
    if any("/" not in name and "::" not in name for name in names):
        warnings.append("A name without a slash is a single value; a series is written like loss/val.")
    return warnings


def _objectives_of_matches(source: Source, query: Query, page: list[ListedTask]) -> dict[str, str | None]:
    """Return the objectives of all the tasks that a listing ranks or filters by a loss, by their ids.

    The tasks of other pages are included, because the best of a page may lead only by having another kind of loss.
    A page without any of mlkit's runs is not worth the further request.
    """
    uses_a_loss = any(depends_on_objective(selector.name) for selector in query.selectors)
    has_mlkit_runs = any(task.local_id for task in page)
    return source.objectives(query) if uses_a_loss and has_mlkit_runs else {}


def find_experiment(request: FindExperimentRequest, progress: Progress) -> TaskPage:
    """List a project's tasks by a part of their name, under the argument names that clearml-mcp uses."""
    arguments = request.model_dump()
    name = arguments.pop("experiment_pattern")
    return list_tasks(ListTasksRequest(name=name, **arguments), progress)


def list_projects(request: ProjectsRequest, progress: Progress) -> ProjectPage:
    """Return a page of the projects whose path contains the pattern, without ClearML's internal ones."""
    source = open_source(request.source)
    pattern = (request.pattern or "").casefold()
    projects = [each for each in source.projects() if pattern in each.name.casefold() and not each.is_internal]
    page = request.window().of(projects)
    return ProjectPage(**request.page(page, len(projects)), source=source.name)


def list_queues(request: PageRequest, progress: Progress) -> QueuePage:
    """Return a page of the server's queues."""
    from clearml_ops.sources import queues  # This loads `requests`, which the local listings do without.

    all_queues = queues.list_queues(server_source().client)
    page = request.window().of(all_queues)
    return QueuePage(**request.page(page, len(all_queues)), source="clearml")


def list_datasets(request: DatasetsRequest, progress: Progress) -> DatasetPage:
    """Return a page of the server's dataset versions, newest first."""
    source = server_source()
    query = Query(
        project_ids=project_ids(source, request.project_name) if request.project_name else (),
        name=request.name,
        tags=request.tags,
    )
    page = source.datasets(query, request.window())
    return DatasetPage(**request.page(page, source.count_datasets(query)), source="clearml")


def project_stats(request: StatsRequest, progress: Progress) -> ProjectStats:
    """Count the tasks of a project and its children, by status and by type."""
    source = open_source(request.source)
    query = Query(project_ids=project_ids(source, request.project_name))
    total = source.count_tasks(query)

    def count_with_status(status: str) -> int:
        return source.count_tasks(replace(query, statuses=[status]))

    def count_of_type(task_type: str) -> int:
        return source.count_tasks(replace(query, types=[task_type]))

    return ProjectStats(
        source=source.name,
        project_name=request.project_name,
        total_tasks=total,
        archived_tasks=source.count_tasks(replace(query, archived="only")),
        status_breakdown=_breakdown(total, get_args(Status), count_with_status),
        task_types=_breakdown(total, get_args(TaskType), count_of_type),
    )


def _breakdown(total: int, keys: Iterable[str], count: Callable[[str], int]) -> dict[str, int]:
    """Return the count of each key that has any tasks.

    Each count is a request, so counting stops once `total` is reached. The usual keys should come first.
    """
    counts: dict[str, int] = {}
    for key in keys:
        if sum(counts.values()) >= total:
            break
        if found := count(key):
            counts[key] = found
    return counts
