"""Defines `Source`, the interface through which commands read tasks and models, and its queries and records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

from clearml_ops.domain.conditions import Condition, MetricSelector
from clearml_ops.domain.entities import (
    FROZEN,
    Artifact,
    ListedTask,
    LogLine,
    Metric,
    Model,
    ModelDetails,
    Point,
    Project,
    SourceName,
    TaskDetails,
)
from clearml_ops.domain.objectives import objective_of
from mlkit_core.page import Window


@dataclass(frozen=True, kw_only=True)
class Query:
    """Says which tasks or models are wanted, in which order. Text is literal, and an empty field filters nothing."""

    project_ids: Sequence[str] = ()
    user_ids: Sequence[str] = ()
    tags: Sequence[str] = ()
    name: str | None = None
    exact_name: str | None = None
    text: str | None = None
    """This is looked for in the name, the comment, the tags and the id."""
    since: datetime | None = None
    until: datetime | None = None
    archived: Literal["exclude", "include", "only"] = "exclude"
    statuses: Sequence[str] = ()
    types: Sequence[str] = ()
    conditions: Sequence[Condition] = ()
    sort: Literal["created", "updated", "name"] | MetricSelector = "created"
    descending: bool = True
    framework: str | None = None
    task_id: str | None = None
    """Only the models that this task made are wanted."""

    @property
    def selectors(self) -> list[MetricSelector]:
        """Return the metrics that the query sorts or filters by. A task must have them all, and its row shows them."""
        sorted_by = [self.sort] if isinstance(self.sort, MetricSelector) else []
        filtered_by = [condition.figure for condition in self.conditions]
        return list(dict.fromkeys(sorted_by + filtered_by))


@dataclass(frozen=True, kw_only=True)
class TaskRecord:
    """Holds everything that one read of a task returns."""

    details: TaskDetails
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    metrics: list[Metric] = field(default_factory=list)
    artifacts: list[Artifact] = field(default_factory=list)
    input_model_ids: list[str] = field(default_factory=list)
    output_model_ids: list[str] = field(default_factory=list)
    entry_point: str = ""
    """An agent would run this script. It is empty if the task has none."""
    is_dataset: bool = False
    gpu_count: int | None = None
    """The machine that ran the task had this many GPUs, if that is known."""
    run_status: str | None = None
    """mlkit records here how its run ended, because the server forgets that when the task is published."""

    @property
    def objective(self) -> str | None:
        """Return the objective that the task was trained with, if that is known."""
        return objective_of(self.parameters, is_mlkit_run=self.details.local_id is not None)

    def unknown_outcome_warnings(self) -> list[str]:
        """Return a warning if nothing records whether the task completed or failed."""
        if self.details.status in FROZEN and self.run_status is None:
            return [f"The task is {self.details.status}, and ClearML does not keep whether it had completed or failed."]
        return []


class Source(Protocol):
    """Reads tasks and models from one place: a ClearML server or the local store."""

    name: SourceName

    def projects(self) -> list[Project]:
        """Return every project, sorted by name."""

    def users(self) -> dict[str, str]:
        """Return each user's name, by the user's id."""

    def count_tasks(self, query: Query) -> int:
        """Return how many tasks match, on all pages."""

    def list_tasks(self, query: Query, window: Window) -> list[ListedTask]:
        """Return one page of the tasks that match."""

    def objectives(self, query: Query) -> dict[str, str | None]:
        """Return the training objective of every task that matches, by the task's id."""

    def tasks_starting_with(self, prefixes: Sequence[str]) -> list[TaskRecord]:
        """Return the tasks whose id starts with one of `prefixes`. An ambiguous prefix may give only some of them."""

    def configurations(self, task_id: str) -> dict[str, Any]:
        """Return the task's configuration objects, by name."""

    def points(self, task_id: str, metric: str) -> dict[str, list[Point]]:
        """Return the exact points of each variant of a metric, in step order."""

    def log(self, task_id: str, at_least: int | None = None, since: datetime | None = None) -> list[LogLine]:
        """Return the end of the log, oldest line first.

        That is `at_least` lines or more if there are so many, or the lines from `since` on, or by default all of them.
        """

    def count_models(self, query: Query) -> int:
        """Return how many models match, on all pages."""

    def list_models(self, query: Query, window: Window) -> list[Model]:
        """Return one page of the models that match."""

    def models_starting_with(self, prefixes: Sequence[str]) -> list[ModelDetails]:
        """Return the models whose id starts with one of `prefixes`."""

    def model_files(self, model: Model) -> list[Artifact]:
        """Return the files that make up a model."""
