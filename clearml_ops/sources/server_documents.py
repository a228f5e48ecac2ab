"""Converts the JSON documents that a ClearML server returns into mlkit's entities.

The server leaves out a field that is not set, instead of sending null, so nearly every field is read with a default.
"""

import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any

from clearml_ops.domain.conditions import MetricSelector
from clearml_ops.domain.entities import Artifact, Dataset, ListedTask, Metric, Model, ModelDetails, TaskDetails
from clearml_ops.domain.objectives import OBJECTIVE_SECTIONS, objective_of
from clearml_ops.sources.interface import TaskRecord
from clearml_ops.sources.server_values import configuration_value, typed_value
from mlkit_core.store.history import SINGLE_STEP

Document = dict[str, Any]

# mlkit marks a task by these keys in its `runtime` properties, which a clone does not copy and a Reset clears.
RUN_MARK = "mlkit_run"
"""This key holds the local id of the run that the task mirrors."""
STATUS_MARK = "mlkit_status"
"""This key holds the run's status, which the task's own status no longer tells once it is published."""
CAUSE_MARK = "mlkit_cause"
"""This key holds the error that ended a job, since its agent replaces the task's status reason by an exit code."""
CAUSE_TIME_MARK = "mlkit_cause_time"
"""This key holds the server's time of that error. A status that changed much later is that of another try."""
_AGENTS_REASONS = ("worker execution exit code", "user abort", "task was stopped by")
_AGENTS_DELAY = timedelta(minutes=2)

# Requests always name the fields that they want, because a whole task carries its script and its git diff.
_COMMON_FIELDS = ["name", "project.name", "tags", "system_tags", "created"]
_BASIC_TASK_FIELDS = [*_COMMON_FIELDS, "status", "type", "user.name", "comment", "last_update"]
LISTED_TASK_FIELDS = [*_BASIC_TASK_FIELDS, f"runtime.{RUN_MARK}"]
RECORD_FIELDS = [
    *_BASIC_TASK_FIELDS, "runtime", "script.version_num", "script.entry_point", "parent.id", "execution.queue.name",
    "last_worker", "status_reason", "status_message", "status_changed", "started", "completed", "last_iteration",
    "hyperparams", "last_metrics", "execution.artifacts", "models.input.model.id", "models.output.model.id",
]  # fmt: skip
OBJECTIVE_FIELDS = [f"runtime.{RUN_MARK}", *(f"hyperparams.{section}.objective" for section in OBJECTIVE_SECTIONS)]
MODEL_FIELDS = [*_COMMON_FIELDS, "framework", "task.id", "uri"]
MODEL_DETAIL_FIELDS = [*MODEL_FIELDS, "comment", "metadata", "design", "labels", "ready"]
DATASET_FIELDS = [*_COMMON_FIELDS, "status", "runtime"]


def metric_field(selector: MetricSelector) -> str:
    """Return the dotted path of a metric's value in a task. The server keys metrics and variants by their MD5."""
    metric_hash, variant_hash = (
        hashlib.md5(name.encode(), usedforsecurity=False).hexdigest() for name in selector.series
    )
    value_key = "value" if selector.aggregate == "last" else f"{selector.aggregate}_value"
    return f"last_metrics.{metric_hash}.{variant_hash}.{value_key}"


def listed_task(document: Document, selectors: list[MetricSelector]) -> ListedTask:
    """Convert a task that was read with `LISTED_TASK_FIELDS` and the fields of `selectors`."""
    metrics = {str(selector): nested_get(document, metric_field(selector)) for selector in selectors}
    return ListedTask(**_task_fields(document), metrics=metrics)


def objective(document: Document) -> str | None:
    """Return the training objective of a task that was read with `OBJECTIVE_FIELDS`."""
    return objective_of(_parameters(document), is_mlkit_run=nested_get(document, f"runtime.{RUN_MARK}") is not None)


def task_record(document: Document, web: str | None) -> TaskRecord:
    """Convert a task that was read with `RECORD_FIELDS`. `web` is the web app's address, if that is known."""
    page = f"projects/{nested_get(document, 'project.id') or '*'}/experiments/{document['id']}"
    details = TaskDetails(
        **_task_fields(document),
        status_reason=_status_reason(document),
        started=_time(document.get("started")),
        completed=_time(document.get("completed")),
        step=document.get("last_iteration"),
        **_progress_fields(document),
        commit=nested_get(document, "script.version_num") or None,
        parent=nested_get(document, "parent.id"),
        queue=nested_get(document, "execution.queue.name"),
        worker=document.get("last_worker"),
        url=f"{web}/{page}" if web else None,
    )
    series = [each for variants in document.get("last_metrics", {}).values() for each in variants.values()]
    return TaskRecord(
        details=details,
        parameters=_parameters(document),
        metrics=sorted(map(_metric, series), key=Metric.sort_key),
        artifacts=[_artifact(each) for each in nested_get(document, "execution.artifacts") or ()],
        input_model_ids=_model_ids(document, "input"),
        output_model_ids=_model_ids(document, "output"),
        entry_point=nested_get(document, "script.entry_point") or "",
        is_dataset="dataset" in (document.get("system_tags") or ()),
        gpu_count=nested_get(document, "runtime.gpu_count"),
        run_status=nested_get(document, f"runtime.{STATUS_MARK}"),
    )


def model(document: Document) -> Model:
    """Convert a model that was read with `MODEL_FIELDS`."""
    return Model(
        **_common_fields(document),
        framework=document.get("framework"),
        task_id=nested_get(document, "task.id"),
        url=document.get("uri"),
    )


def model_details(document: Document) -> ModelDetails:
    """Convert a model that was read with `MODEL_DETAIL_FIELDS`."""
    metadata = (document.get("metadata") or {}).values()
    return ModelDetails(
        **dict(model(document)),
        comment=document.get("comment") or "",
        metadata={each["key"]: typed_value(each.get("value"), each.get("type")) for each in metadata},
        configuration=_model_configuration(document),
        labels=document.get("labels") or {},
        published=bool(document.get("ready")),
    )


def dataset(document: Document) -> Dataset:
    """Convert a dataset's task that was read with `DATASET_FIELDS`."""
    fields = _common_fields(document)
    if fields["project"]:
        # ClearML keeps a dataset in the hidden project PROJECT/.datasets/NAME.
        fields["project"] = fields["project"].partition("/.datasets/")[0]
    return Dataset(
        **fields,
        version=nested_get(document, "runtime.version"),
        status=document.get("status", "unknown"),
        files=nested_get(document, "runtime.ds_file_count"),
        size_bytes=nested_get(document, "runtime.ds_total_size"),
    )


def _status_reason(document: Document) -> str | None:
    """Return why a task failed or stopped, from the two fields in which the server may say so."""
    if document.get("status") not in ("failed", "stopped"):
        return None
    cause_time = _time(nested_get(document, f"runtime.{CAUSE_TIME_MARK}"))
    changed = _time(document.get("status_changed"))
    is_agents_reason = document.get("status_reason", "").startswith(_AGENTS_REASONS)
    if is_agents_reason and cause_time and changed and changed - cause_time <= _AGENTS_DELAY:
        return str(nested_get(document, f"runtime.{CAUSE_MARK}"))
    texts = [document.get("status_reason"), document.get("status_message")]
    distinct_texts = dict.fromkeys(text for text in texts if text)
    return ": ".join(distinct_texts) or None


def _progress_fields(document: Document) -> Document:
    """Return the step count and the speed that mlkit writes into the runtime properties of its own tasks."""
    runtime = document.get("runtime") or {}
    if RUN_MARK not in runtime:
        return {"total_steps": None}
    names = ["total_steps", "steps_per_second", "tokens_per_second"]
    if document.get("status") == "in_progress":
        names.append("estimated_seconds_left")
    return {name: runtime.get(name) for name in names}


def _model_configuration(document: Document) -> Any:
    """Return a model's configuration, which the SDK stores as text under design.design."""
    design = document.get("design") or {}
    if "design" in design:
        return configuration_value(design["design"] or None, "hocon")
    return design or None


def _parameters(document: Document) -> dict[str, dict[str, Any]]:
    """Return a task's typed parameters, by section and name."""
    return {
        section: {name: typed_value(each.get("value"), each.get("type")) for name, each in values.items()}
        for section, values in document.get("hyperparams", {}).items()
    }


def _model_ids(document: Document, role: str) -> list[str]:
    """Return the ids of a task's "input" or "output" models."""
    ids = [nested_get(entry, "model.id") for entry in nested_get(document, f"models.{role}") or ()]
    return [model_id for model_id in ids if model_id]


def _common_fields(document: Document) -> Document:
    """Return the fields that tasks, models and datasets all have."""
    return {
        "id": document["id"],
        "name": document.get("name", ""),
        "project": nested_get(document, "project.name"),
        "tags": document.get("tags") or [],
        "archived": "archived" in (document.get("system_tags") or ()),
        "created": _time(document.get("created")),
    }


def _task_fields(document: Document) -> Document:
    """Return the fields that `ListedTask` and `TaskDetails` have in common."""
    return _common_fields(document) | {
        "status": document.get("status", "unknown"),
        "type": document.get("type", "custom"),
        "user": nested_get(document, "user.name"),
        "comment": document.get("comment") or "",
        "last_update": _time(document.get("last_update")),
        "local_id": nested_get(document, f"runtime.{RUN_MARK}"),
        "clearml_id": document["id"],
    }


def _metric(series: Document) -> Metric:
    """Convert the server's summary of a series, which lacks the last step."""
    min_step = series.get("min_value_iteration")
    max_step = series.get("max_value_iteration")
    return Metric(
        metric=series.get("metric", ""),
        variant=series.get("variant", ""),
        last_value=series.get("value"),
        min_value=series.get("min_value"),
        min_step=None if min_step == SINGLE_STEP else min_step,
        max_value=series.get("max_value"),
        max_step=None if max_step == SINGLE_STEP else max_step,
        iterations=series.get("count"),
    )


def _artifact(document: Document) -> Artifact:
    return Artifact(
        key=document["key"],
        type=document.get("type"),
        mode=document.get("mode"),
        uri=document.get("uri"),
        content_type=nested_get(document, "type_data.content_type"),
        size_bytes=document.get("content_size"),
        sha256=document.get("hash"),
        timestamp=document.get("timestamp"),
    )


def _time(text: str | None) -> datetime | None:
    """Read an ISO timestamp. One without a time zone is in UTC."""
    if not text:
        return None
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def nested_get(document: Any, path: str) -> Any:
    """Return the value at a dotted path such as "project.name", or None if any part of the path is missing."""
    for key in path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document
