"""Tasks, models and their parts, the same from either source."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from mlkit_core.operation import Result

SourceName = Literal["clearml", "local"]
Status = Literal[
    "created", "completed", "failed", "stopped", "in_progress", "queued", "published", "publishing", "closed", "unknown"
]
TaskType = Literal[
    "training", "testing", "inference", "data_processing", "application", "monitor", "controller", "optimizer",
    "service", "qc", "custom", "report",
]  # fmt: skip

SUCCEEDED = ("completed", "published", "publishing", "closed")
ENDED = (*SUCCEEDED, "failed", "stopped")
SINGLE_VALUES = "Summary"
"""The metric that ClearML files values without a step under."""


class Project(Result):
    id: str
    """The project's id."""
    name: str
    """Its full path."""

    @property
    def is_internal(self) -> bool:
        """ClearML keeps datasets, pipelines and reports in projects of its own, such as LLM/.datasets."""
        return "/." in f"/{self.name}"


class Task(Result):
    id: str
    """The task's id."""
    name: str
    """Its name, which need not be unique."""
    status: str
    """Its state."""
    project: str | None
    """Its project's full path."""
    type: str
    """Its kind of work."""
    tags: list[str]
    """Its tags."""
    user: str | None
    """Who created it."""
    comment: str
    """Its description."""
    archived: bool
    """Whether it is archived."""
    created: datetime | None
    """When it was created."""
    last_update: datetime | None
    """When it last changed."""


class ListedTask(Task):
    metrics: dict[str, float | None] = {}
    """The metrics that the listing sorts or filters by."""


class TaskDetails(Task):
    status_reason: str | None
    """Why it failed or stopped."""
    started: datetime | None
    """When it began to run."""
    completed: datetime | None
    """When it ended."""
    step: int | None
    """The last step reported."""
    total_steps: int | None
    """The steps that a local run will take."""


class Point(NamedTuple):
    step: int
    value: float | None


class Metric(Result):
    metric: str
    """The metric, such as loss."""
    variant: str
    """Its variant, such as val."""
    last_value: float | None
    """The value at the last step; null if it was not finite."""
    last_step: int | None = None
    """That step, where it is known."""
    min_value: float | None
    """The lowest value."""
    min_step: int | None
    """Its step."""
    max_value: float | None
    """The highest value."""
    max_step: int | None
    """Its step."""
    iterations: int | None
    """How many points there are."""
    curve: list[Point] | None = None
    """[step, value] pairs, when asked for."""

    @property
    def name(self) -> str:
        return f"{self.metric}/{self.variant}"


class Artifact(Result):
    key: str
    """The artifact's name."""
    type: str | None = None
    """Its kind."""
    mode: str | None = None
    """input or output."""
    uri: str | None = None
    """Where it is stored."""
    content_type: str | None = None
    """Its media type."""
    size_bytes: int | None = None
    """Its size."""
    sha256: str | None = None
    """Its hash."""
    timestamp: datetime | None = None
    """When it was stored."""


class Model(Result):
    id: str
    """The model's id. A local model has the id of the run that trained it."""
    name: str
    """Its name."""
    project: str | None
    """Its project's full path."""
    framework: str | None
    """The framework that it is for."""
    tags: list[str]
    """Its tags."""
    task_id: str | None
    """The task that made it."""
    url: str | None
    """Where its weights are."""
    archived: bool
    """Whether it is archived."""
    created: datetime | None
    """When it was created."""


class ModelDetails(Model):
    comment: str
    """Its description."""
    metadata: dict[str, Any]
    """Its metadata, typed as stored."""
    configuration: Any
    """Its configuration: an object where the text can be read as one, and otherwise the text."""
    labels: dict[str, int]
    """Its label enumeration."""


class LogLine(Result):
    time: datetime
    """When the line was reported."""
    level: str
    """Its level. ClearML files standard error under error."""
    text: str
    """The line, without terminal escapes."""
