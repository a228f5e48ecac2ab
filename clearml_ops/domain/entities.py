"""Defines tasks, models and their parts, in the same form for a ClearML server and for the local store.

The docstrings of `Result` classes and their fields are sent to MCP clients, whose tool list has a size limit. So the
fields' docstrings are brief, and classes are explained in comments.
"""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from mlkit_core.operation import Result
from mlkit_core.store.history import SINGLE_VALUES

SourceName = Literal["clearml", "local"]
Status = Literal[
    "created", "completed", "failed", "stopped", "in_progress", "queued", "published", "publishing", "closed", "unknown"
]
TaskType = Literal[
    "training", "testing", "inference", "data_processing", "application", "monitor", "controller", "optimizer",
    "service", "qc", "custom", "report",
]  # fmt: skip

FROZEN = ("published", "publishing", "closed")
"""A task with one of these statuses cannot change, and the server no longer says whether it had failed."""
SUCCEEDED = ("completed", *FROZEN)
ENDED = (*SUCCEEDED, "failed", "stopped")
CHECKPOINT = "checkpoint"
"""This is the key of the artifact that a job resumes from."""
SAVE_TAG = "mlkit-cancel-and-save"
"""A run on another machine ends and saves its adapter when its task gets this tag."""
PARENT_FACT = "parent_adapter"
"""This fact of a run is the id of the run or the ClearML model whose adapter it continues."""
PARENT_STEP_FACT = "parent_checkpoint_step"
"""A run has this fact if it continues a checkpoint of that run, and not its final adapter."""
LOCAL_ID_PREFIX = "local-"
"""The id of every run in the local store begins with this."""
DATASET_SCHEME = "clearml://"
PARAMETER_SECTION = "Args"
"""ClearML groups a task's parameters into sections, and this one normally holds a run's settings."""
SCRIPT_PARAMETER_SECTION = "mlkit"
"""This section holds a run's settings when the task's Args belong to a script that started the run."""


class Project(Result):
    id: str
    """The project's id."""
    name: str
    """Its full path."""

    @property
    def is_internal(self) -> bool:
        """Return whether ClearML made the project for datasets, pipelines or reports, such as LLM/.datasets."""
        return "/." in f"/{self.name}"


# The fields that a task has both in a listing and on its own.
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


# A tracked run has two ids, and results give both.
class Ids(Result):
    local_id: str | None = None
    """The run's id in the store of the machine that trained it."""
    clearml_id: str | None = None
    """Its id in ClearML."""


class ListedTask(Ids, Task):
    metrics: dict[str, float | None] = {}
    """The metrics that the listing sorts or filters by."""
    objective: str | None = None
    """Its training objective, if one of those metrics is a loss or a reward."""


class TaskDetails(Ids, Task):
    status_reason: str | None
    """Why it failed or stopped."""
    started: datetime | None
    """When it began to run."""
    completed: datetime | None
    """When it ended."""
    step: int | None
    """The last step reported."""
    total_steps: int | None
    """The steps that an mlkit run will take."""
    steps_per_second: float | None = None
    """Its speed, validation included."""
    tokens_per_second: float | None = None
    """Its speed in tokens."""
    estimated_seconds_left: float | None = None
    """The time left, while it runs."""
    commit: str | None = None
    """The git commit of its working folder."""
    parent: str | None = None
    """The id of its original, or of the task that started it."""
    queue: str | None = None
    """The ClearML queue that it was last put in."""
    worker: str | None = None
    """The agent that last ran it."""
    url: str | None = None
    """Its page in the web app."""
    warnings: list[str] = []
    """The run's warnings, and any trouble with sending it to ClearML."""


# A task that waits in a queue.
class Waiting(Result):
    id: str
    """The task's id."""
    name: str
    """Its name."""


class Queue(Result):
    id: str
    """The queue's id."""
    name: str
    """Its name."""
    workers: list[str]
    """The agents that listen to it."""
    waiting: list[Waiting]
    """The tasks in it, the next one first."""


# One version of a ClearML Dataset.
class Dataset(Result):
    id: str
    """The id of this version, for clearml://ID."""
    name: str
    """Its name."""
    project: str | None
    """Its project's full path."""
    version: str | None
    """Its version."""
    status: str
    """Its state. It can be read once it is completed or published."""
    tags: list[str]
    """Its tags."""
    files: int | None
    """Its file count, with parents'."""
    size_bytes: int | None
    """Their size."""
    created: datetime | None
    """When it was created."""


# One point of a curve. Its value is None if it was not finite.
class Point(NamedTuple):
    step: int
    value: float | None


# The summary of one series. ClearML names a series by a "metric" (a chart) and a "variant" (a line in it).
class Metric(Result):
    metric: str
    """The metric, such as loss."""
    variant: str
    """Its variant, such as val."""
    last_value: float | None
    """The value at the last step; null if it was not finite."""
    last_step: int | None = None
    """The last step, if known."""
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

    def sort_key(self) -> tuple[bool, bool, str]:
        """Return a key that puts the series first, by name, and then the single values, led by eval_loss.

        Single values have no step. They go last, because scripts read a step from the first rows.
        """
        is_single_value = self.metric == SINGLE_VALUES
        is_eval_loss = is_single_value and self.variant == "eval_loss"
        return is_single_value, not is_eval_loss, self.name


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
    published: bool = False
    """Whether it is published, and so cannot change."""


class LogLine(Result):
    time: datetime
    """When the line was reported."""
    level: str
    """Its level. ClearML files standard error under error."""
    text: str
    """The line, without terminal escapes."""
