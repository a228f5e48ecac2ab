"""Declares what the `tasks` and `models` operations return.

Each field's docstring is its help text, which is brief because the MCP tool list has a size limit.
"""

from typing import Any

from pydantic import Field

from clearml_ops.domain.conditions import Verdict
from clearml_ops.domain.entities import (
    LOCAL_ID_PREFIX,
    Artifact,
    Dataset,
    Ids,
    ListedTask,
    LogLine,
    Metric,
    Model,
    ModelDetails,
    Point,
    Project,
    Queue,
    SourceName,
    TaskDetails,
)
from mlkit_core.operation import Result
from mlkit_core.page import Counted, Page


class Sourced(Result):
    source: SourceName
    """Whether ClearML or the local store answered."""


class _AboutTask(Ids, Sourced):
    task_id: str
    """The task's full id."""


class _WithWarnings(Result):
    warnings: list[str] = []
    """Any warnings."""


class TaskPage(_WithWarnings, Sourced, Page[ListedTask]):
    mixes_objectives: bool = Field(
        default=False,
        exclude=True,
        description="Whether the listing ranks or filters unlike losses, so that a table shows each task's objective.",
    )


class ProjectPage(Sourced, Page[Project]):
    pass


class ModelPage(Sourced, Page[Model]):
    pass


class QueuePage(Sourced, Page[Queue]):
    pass


class DatasetPage(Sourced, Page[Dataset]):
    pass


class TaskInfo(Sourced, TaskDetails):
    pass


class FinishedTask(TaskInfo):
    adapter: str | None = None
    """What to give as adapter: a local run's folder, or else the task's id."""
    eval_loss: float | None = None
    """The adapter's validation loss."""
    final_loss: float | None = None
    """The last step's loss."""
    metrics: dict[str, float | None] = {}
    """All of its single values."""


class Parameters(_AboutTask):
    parameters: dict[str, dict[str, Any]]
    """For each section, each name's value, typed as stored. Names stay flat: optim/beta1."""
    configurations: dict[str, Any]
    """Each configuration object: an object where it was stored as one, and otherwise its text."""


class Metrics(Counted, _WithWarnings, _AboutTask):
    metrics: list[Metric]
    """The summary of each series."""
    png: str | None
    """The picture that was written."""
    plot: bool = Field(default=False, exclude=True)
    """Whether the curves are to be drawn in the terminal too."""

    def charts(self) -> dict[str, dict[str, list[Point]]]:
        """Return a chart for each metric, with a curve for each of its variants."""
        charts: dict[str, dict[str, list[Point]]] = {}
        for series in self.metrics:
            if series.curve:
                charts.setdefault(series.metric, {})[series.variant] = series.curve
        return charts


class ComparedTask(Ids):
    id: str
    """The task's full id."""
    name: str
    """Its name."""
    status: str
    """Its state."""
    objective: str | None = None
    """Its training objective, if known."""
    parameters: dict[str, Any]
    """Its parameters that differ among the tasks, by section/name."""
    metrics: list[Metric]
    """Its metrics."""


class Comparison(_WithWarnings, Result):
    source: str
    """clearml, local, or clearml+local."""
    tasks: list[ComparedTask]
    """The tasks, in the order given."""
    png: str | None
    """The picture that was written."""
    plot: bool = Field(default=False, exclude=True)
    """Whether the curves are to be drawn in the terminal too."""

    def charts(self) -> dict[str, dict[str, list[Point]]]:
        """Return a chart for each series, with a curve for each task that has it."""
        charts: dict[str, dict[str, list[Point]]] = {}
        for task in self.tasks:
            label = f"{task.name} ({short_id(task.id)})"
            for series in task.metrics:
                if series.curve:
                    charts.setdefault(series.name, {})[label] = series.curve
        return charts


class Artifacts(Counted, _AboutTask):
    artifacts: list[Artifact]
    """The task's artifacts. Those of a local run are its adapter's files."""


class Log(_AboutTask):
    lines: list[LogLine]
    """The lines, oldest first. With follow, they are streamed instead."""
    truncated: bool
    """Whether there are earlier lines."""
    total: int | None
    """The log's line count, or null if only its end was read."""
    next_cursor: str | None
    """Pass this as the cursor for the earlier lines."""


class ProjectStats(Sourced):
    project_name: str
    """The project."""
    total_tasks: int
    """The count of unarchived tasks, with child projects'."""
    archived_tasks: int
    """The count of archived tasks."""
    status_breakdown: dict[str, int]
    """The tasks in each state."""
    task_types: dict[str, int]
    """The tasks of each type."""


class Check(_WithWarnings, _AboutTask):
    passed: bool
    """Whether every condition holds. The exit code is 6 if not."""
    checks: list[Verdict]
    """Each condition's outcome."""
    objective: str | None = None
    """The task's training objective, if known."""
    baseline_objective: str | None = None
    """The baseline's training objective, if known."""

    def exit_code(self) -> int:
        return 0 if self.passed else 6


class DownloadedFile(Result):
    path: str
    """Where the file is."""
    size_bytes: int
    """Its size."""
    verified: bool
    """Whether the download was checked against a stored hash."""


class Download(Sourced):
    files: list[DownloadedFile]
    """The files written."""


class Deleted(_WithWarnings):
    task_id: str
    """The run that was forgotten."""
    deleted_files: list[str]
    """The files that were deleted with it."""
    folder: str | None
    """Its output folder, if that is still there."""


class Push(_WithWarnings):
    task_id: str
    """The local run."""
    clearml_task_id: str
    """Its task on the server."""
    clearml_model_id: str | None
    """Its adapter on the server, once the run has one."""


class ModelInfo(Sourced):
    model: ModelDetails | None
    """The model, when a model's id was given."""
    input: list[ModelDetails]
    """The models that the task used, when a task's id was given."""
    output: list[ModelDetails]
    """The models that the task made."""


class ModelFile(Result):
    id: str
    """The model's id."""
    name: str
    """The model's name."""
    framework: str | None
    """The framework that it is for."""
    url: str | None
    """Where the file is."""
    uri: str | None
    """The same, under clearml-mcp's other name."""


class ModelFiles(Counted, Sourced):
    input_models: list[ModelFile]
    """The files of the models that the task used."""
    output_models: list[ModelFile]
    """The files of the models that the task made, or of the model whose id was given."""


def short_id(full_id: str) -> str:
    """Return the start of an id, which is enough to name the task or the model in a later command."""
    if full_id.startswith(LOCAL_ID_PREFIX):
        return full_id[: len(LOCAL_ID_PREFIX) + 8]
    return full_id[:8]
