"""Declares the arguments of the `tasks` and `models` operations.

The names follow clearml-mcp's, so that its users can switch. Each field's docstring is its help text, which is brief
because the MCP tool list has a size limit.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clearml_ops.domain.entities import Status, TaskType
from mlkit_core.operation import Flag, OneOrMany, Repeatable, Request, Text
from mlkit_core.page import CursorRequest, PageRequest
from mlkit_core.spelling import flag

ProjectName = Annotated[Text | None, Flag("NAME", name="--project")]
Tags = Annotated[list[Text], OneOrMany, Flag("TAG", name="--tag")]
Moment = Annotated[Text | None, Flag("WHEN")]


class SourceOption(Request):
    source: Literal["auto", "clearml", "local"] = "auto"
    """auto uses ClearML if set up, but not for local- ids."""


# The filters that listings of tasks and of models have in common.
class Filters(Request):
    project_name: ProjectName = None
    """Only this project and its children."""
    tags: Tags = []
    """Only those with this tag. If there are several, all must match."""
    name: Text | None = None
    """Only those whose name holds this text, in any case."""
    user: Annotated[Text | None, Flag("NAME")] = None
    """Only this user's."""
    since: Moment = None
    """Only those created since 2026-01-31, 2026-01-31T09:00 (UTC), or an age such as 12h or 7d."""
    until: Moment = None
    """Only those created up to this time. A date includes its day."""
    archived: Literal["exclude", "include", "only"] = "exclude"
    """Whether to list archived ones."""


class ListTasksRequest(SourceOption, PageRequest, Filters):
    status: Annotated[list[Status], OneOrMany] = []
    """Only tasks in this state."""
    type: Annotated[list[TaskType], OneOrMany] = []
    """Only tasks of this type."""
    where: Annotated[list[Text], OneOrMany, Flag("CONDITION")] = []
    """Only tasks that meet a condition such as "eval_loss<0.9"."""
    sort: Annotated[Text, Flag("KEY")] = "created"
    """created, updated, name, or a metric such as eval_loss or min(loss/val), which leaves out tasks without it."""
    order: Literal["asc", "desc"] | None = None
    """By default the newest, the first in the alphabet or the lowest comes first."""


class SearchTasksRequest(ListTasksRequest):
    query: Text
    """Text to find in the name, the comment, a tag or the id, in any case."""


class FindExperimentRequest(SourceOption, PageRequest):
    project_name: Text
    """The project to look in, with its children."""
    experiment_pattern: Text
    """Text to find in the name, in any case."""


class TaskRequest(SourceOption):
    task_id: Text
    """A task's id, name, unique id prefix or URL."""


class ArtifactsRequest(CursorRequest, TaskRequest):
    pass


class _CurveOptions(Request):
    metrics: Annotated[list[Text], OneOrMany, Flag("NAME", name="--metric")] = []
    """Only this metric, such as loss or loss/val. Machine metrics are given only when named."""
    points: Annotated[int, Field(ge=4, le=1_000_000)] | None = None
    """Give each curve too, reduced to this many points. Spikes are kept."""
    plot: bool = False
    """Draw the curves."""
    png: Annotated[Text | None, Flag("FILE", for_tools=False)] = None
    """Draw the curves to this file."""


class MetricsRequest(CursorRequest, _CurveOptions, TaskRequest):
    all: Annotated[bool, Flag(for_tools=False)] = False
    """Give every point of each curve."""


class CompareRequest(SourceOption, _CurveOptions):
    task_ids: Annotated[list[Text], Field(min_length=1, max_length=100)]
    """The tasks' ids, names, unique id prefixes or URLs."""


class LogsRequest(TaskRequest):
    tail: Annotated[int, Field(ge=0)] = 100
    """How many of the last lines to give."""
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,9}$", examples=["100"])] | None = None
    """Give the lines before those that came with this next_cursor. While the log grows, some may come twice."""
    all: Annotated[bool, Flag(for_tools=False)] = False
    """Give the whole log."""
    follow: Annotated[bool, Flag(for_tools=False)] = False
    """Print lines as they come, until the task ends. With {--json}, each line is an object."""


class ProjectsRequest(SourceOption, PageRequest):
    pattern: Text | None = None
    """Only projects whose path holds this text, in any case."""


class FindProjectRequest(ProjectsRequest):
    pattern: Text
    """Text to find in the project's path, in any case."""


class StatsRequest(SourceOption):
    project_name: Text
    """The project, with its children."""


class WaitRequest(TaskRequest):
    timeout: Annotated[float | None, Field(gt=0, le=1e9), Flag("SECONDS", command_help="No limit by default.")] = None
    """Give up after this long, with a retryable error."""
    interval: Annotated[float, Field(gt=0, le=1e9), Flag("SECONDS", for_tools=False)] = 2.0
    """The time between polls."""


class CheckRequest(TaskRequest):
    conditions: Annotated[list[Text], OneOrMany, Field(min_length=1)]
    """Conditions such as "eval_loss<0.9", "max(accuracy/val)>=0.8" or "eval_loss<=baseline+2%"."""
    baseline: Annotated[Text | None, Flag("ID")] = None
    """The task that the word baseline stands for."""


class _DownloadOptions(Repeatable):
    output: Annotated[Text, Flag("DIR")] = "."
    """The folder to download into."""
    extract: bool = False
    """Unpack zip files, which is how ClearML stores folders."""
    overwrite: bool = False
    """Replace files that exist."""


class DownloadArtifactRequest(_DownloadOptions, TaskRequest):
    artifact: Text | None = None
    """The artifact's name. The default is all."""


class PushRequest(Request):
    task_id: Text
    """The local run to send, by its id or name."""


class DeleteRequest(Request):
    task_id: Text
    """The local run to forget."""
    files: bool = False
    """Also delete its adapter and its checkpoint. Other files in its folder stay."""


class DatasetsRequest(PageRequest):
    project_name: ProjectName = None
    """Only this project and its children."""
    name: Text | None = None
    """Only those whose name holds this text."""
    tags: Tags = []
    """Only those with all of these tags."""


# The changes that can be made both to a task and to a model.
class Changes(SourceOption):
    name: Annotated[str, Field(min_length=3)] | None = None
    """A new name."""
    add_tag: Annotated[list[Text], OneOrMany, Flag("TAG")] = []
    """A tag to add."""
    remove_tag: Annotated[list[Text], OneOrMany, Flag("TAG")] = []
    """A tag to remove."""
    archive: Annotated[bool | None, Flag(negatable=True)] = None
    """Archive it, or take it out of the archive."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        requested_changes = self.model_fields_set - {"source", "task_id", "model_id"}
        if not requested_changes:
            raise ValueError(f"Give something to change, such as {flag('--name')} or {flag('--add-tag')}")
        if both := set(self.add_tag) & set(self.remove_tag):
            raise ValueError(f"The tag {min(both)} cannot be both added and removed")
        return self


class UpdateTaskRequest(Changes, TaskRequest):
    clearml_queue: Annotated[Text | None, Flag("NAME")] = None
    """Put it in this queue. A job that was stopped or failed resumes from its checkpoint."""


class UpdateModelRequest(Changes):
    model_id: Text
    """The id or name of a model, or of the task that made it."""
    publish: bool = False
    """Publish it in ClearML, which cannot be undone."""


class CloneRequest(Repeatable):
    task_id: Text
    """The task to copy, by its id or name."""
    set: Annotated[list[Text], OneOrMany, Flag("NAME=VALUE")] = []
    """A parameter to change, such as lr=1e-3 or General/epochs=3."""
    name: Annotated[str, Field(min_length=3)] | None = None
    """The copy's name. By default the original's, with the changes."""
    clearml_queue: Annotated[Text | None, Flag("NAME")] = None
    """Put the copy in this queue. Otherwise it stays a draft."""
    docker: Annotated[Text | None, Flag("IMAGE", for_tools=False)] = None
    """The copy's Docker image. By default the original's."""
    shared_folder: Annotated[list[Text], OneOrMany, Flag("DIR")] = []
    """A folder that the workers have too, so that data in it is not uploaded."""


class ListModelsRequest(SourceOption, PageRequest, Filters):
    framework: Annotated[Text | None, Flag("NAME")] = None
    """Only models for this framework, such as PyTorch."""
    task_id: Annotated[Text | None, Flag("ID", name="--task")] = None
    """Only models that this task made."""


class ModelRequest(SourceOption):
    model_id: Text | None = None
    """A model's id, name, unique id prefix or URL. A task's gives its models."""
    task_id: Annotated[Text | None, Flag("ID", name="--task")] = None
    """Use this task's models instead."""

    @model_validator(mode="after")
    def _require_exactly_one_id(self) -> Self:
        if (self.model_id is None) == (self.task_id is None):
            raise ValueError("Give either a model's id or a task's")
        return self


class ModelFilesRequest(CursorRequest, ModelRequest):
    pass


class DownloadModelRequest(_DownloadOptions, ModelRequest):
    pass
