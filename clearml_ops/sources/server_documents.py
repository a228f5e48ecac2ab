"""From the server's documents to entities. A field that is not set is missing, not null."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from clearml_ops.domain.conditions import Figure
from clearml_ops.domain.entities import Artifact, ListedTask, Metric, Model, ModelDetails, TaskDetails
from clearml_ops.sources.interface import TaskRecord
from clearml_ops.sources.server_values import configuration_value, typed_value

Document = dict[str, Any]

# Fields are always named, because a whole task carries its script and its git diff.
_COMMON_FIELDS = ["name", "project.name", "tags", "system_tags", "created"]
TASK_FIELDS = [*_COMMON_FIELDS, "status", "type", "user.name", "comment", "last_update"]
RECORD_FIELDS = [
    *TASK_FIELDS, "status_reason", "status_message", "started", "completed", "last_iteration",
    "hyperparams", "last_metrics", "execution.artifacts", "models.input.model.id", "models.output.model.id",
]  # fmt: skip
MODEL_FIELDS = [*_COMMON_FIELDS, "framework", "task.id", "uri"]
MODEL_DETAIL_FIELDS = [*MODEL_FIELDS, "comment", "metadata", "design", "labels"]

_NO_STEP = -(2**31)


def figure_path(figure: Figure) -> str:
    hashes = (hashlib.md5(name.encode(), usedforsecurity=False).hexdigest() for name in figure.series)
    return ".".join(["last_metrics", *hashes, "value" if figure.aggregate == "last" else f"{figure.aggregate}_value"])


def listed_task(document: Document, figures: list[Figure]) -> ListedTask:
    return ListedTask(**_task(document), metrics={str(each): _at(document, figure_path(each)) for each in figures})


def task_record(document: Document) -> TaskRecord:
    said = dict.fromkeys(filter(None, (document.get("status_reason"), document.get("status_message"))))
    details = TaskDetails(
        **_task(document),
        status_reason=(": ".join(said) or None) if document.get("status") in ("failed", "stopped") else None,
        started=_time(document.get("started")),
        completed=_time(document.get("completed")),
        step=document.get("last_iteration"),
        total_steps=None,
    )
    series = [each for variants in document.get("last_metrics", {}).values() for each in variants.values()]
    return TaskRecord(
        details=details,
        parameters={
            section: {name: typed_value(each.get("value"), each.get("type")) for name, each in values.items()}
            for section, values in document.get("hyperparams", {}).items()
        },
        metrics=sorted(map(_metric, series), key=lambda metric: metric.name),
        artifacts=[_artifact(each) for each in _at(document, "execution.artifacts") or ()],
        input_model_ids=_model_ids(document, "input"),
        output_model_ids=_model_ids(document, "output"),
    )


def model(document: Document) -> Model:
    return Model(
        **_common(document),
        framework=document.get("framework"),
        task_id=_at(document, "task.id"),
        url=document.get("uri"),
    )


def model_details(document: Document) -> ModelDetails:
    design = document.get("design") or {}
    metadata = (document.get("metadata") or {}).values()
    return ModelDetails(
        **dict(model(document)),
        comment=document.get("comment") or "",
        metadata={each["key"]: typed_value(each.get("value"), each.get("type")) for each in metadata},
        configuration=configuration_value(design["design"] or None, "hocon") if "design" in design else design or None,
        labels=document.get("labels") or {},
    )


def _model_ids(document: Document, side: str) -> list[str]:
    return [found for each in _at(document, f"models.{side}") or () if (found := _at(each, "model.id"))]


def _common(document: Document) -> Document:
    return {
        "id": document["id"],
        "name": document.get("name", ""),
        "project": _at(document, "project.name"),
        "tags": document.get("tags") or [],
        "archived": "archived" in (document.get("system_tags") or ()),
        "created": _time(document.get("created")),
    }


def _task(document: Document) -> Document:
    return _common(document) | {
        "status": document.get("status", "unknown"),
        "type": document.get("type", "custom"),
        "user": _at(document, "user.name"),
        "comment": document.get("comment") or "",
        "last_update": _time(document.get("last_update")),
    }


def _metric(series: Document) -> Metric:
    low, high = (series.get(f"{end}_value_iteration") for end in ("min", "max"))
    return Metric(
        metric=series.get("metric", ""),
        variant=series.get("variant", ""),
        last_value=series.get("value"),
        min_value=series.get("min_value"),
        min_step=None if low == _NO_STEP else low,
        max_value=series.get("max_value"),
        max_step=None if high == _NO_STEP else high,
        iterations=series.get("count"),
    )


def _artifact(document: Document) -> Artifact:
    return Artifact(
        key=document["key"],
        type=document.get("type"),
        mode=document.get("mode"),
        uri=document.get("uri"),
        content_type=_at(document, "type_data.content_type"),
        size_bytes=document.get("content_size"),
        sha256=document.get("hash"),
        timestamp=document.get("timestamp"),
    )


def _time(text: str | None) -> datetime | None:
    moment = datetime.fromisoformat(text) if text else None
    return moment.replace(tzinfo=moment.tzinfo or UTC) if moment else None


def _at(document: Any, path: str) -> Any:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document
