"""The local store as a source: runs are the tasks, and finished adapters are the models."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from clearml_ops.domain.conditions import Figure
from clearml_ops.domain.curves import summarise
from clearml_ops.domain.entities import (
    Artifact,
    ListedTask,
    LogLine,
    Model,
    ModelDetails,
    Point,
    Project,
    SourceName,
    Task,
    TaskDetails,
)
from clearml_ops.sources.interface import Query, TaskRecord
from mlkit_core.page import Window
from mlkit_core.store import history
from mlkit_core.store.runs import Run, all_runs

PARAMETER_SECTION = "Args"
FRAMEWORK = "PyTorch"
_ADAPTER_FILES = ("adapter_*", "tokenizer*", "chat_template.jinja", "generation_config.json", "mlkit_settings.yaml")


def adapter_files(run: Run) -> list[Path]:
    """The run's own files in its output folder, unless they are gone or a later run has replaced them."""
    folder = Path(run.output)
    if run.status != "completed" or run.replaced_by or not (folder / "adapter_config.json").is_file():
        return []
    return sorted(path for pattern in _ADAPTER_FILES for path in folder.glob(pattern) if path.is_file())


class LocalSource:
    name: SourceName = "local"

    def projects(self) -> list[Project]:
        named = {run.project for run in all_runs()}
        parents = {str(parent) for name in named for parent in PurePosixPath(name).parents if parent.name}
        return [Project(id=name, name=name) for name in sorted(named | parents)]

    def users(self) -> dict[str, str]:
        return {run.user: run.user for run in all_runs()}

    def count_tasks(self, query: Query) -> int:
        return len(self.list_tasks(query, Window()))

    def list_tasks(self, query: Query, window: Window) -> list[ListedTask]:
        figures = {figure: history.figure_by_run(figure.series, figure.aggregate) for figure in query.figures}
        runs = [
            run
            for run in all_runs()
            if _matches(run, query)
            and all(values.get(run.id) is not None for values in figures.values())
            and all(each.holds(figures[each.figure][run.id], each.number) for each in query.conditions)
        ]

        def key(run: Run) -> Any:
            return figures[query.sort][run.id] if isinstance(query.sort, Figure) else getattr(run, query.sort)

        return [
            ListedTask(**dict(_task(run)), metrics={str(figure): values[run.id] for figure, values in figures.items()})
            for run in window.of(sorted(runs, key=key, reverse=query.descending))
        ]

    def tasks_starting_with(self, prefixes: Sequence[str]) -> list[TaskRecord]:
        return [_record(run) for run in _starting_with(prefixes)]

    def configurations(self, task_id: str) -> dict[str, Any]:
        return {}

    def points(self, task_id: str, metric: str) -> dict[str, list[Point]]:
        return {variant: points for (name, variant), points in _series(task_id).items() if name == metric}

    def log(self, task_id: str, at_least: int | None = None, since: datetime | None = None) -> list[LogLine]:
        lines = [
            LogLine(time=_time(entry.time), level=entry.level, text=text)
            for entry in history.log_entries(task_id)
            for text in entry.text.split("\n")
        ]
        return [line for line in lines if since is None or line.time >= since]

    def count_models(self, query: Query) -> int:
        return len(self.list_models(query, Window()))

    def list_models(self, query: Query, window: Window) -> list[Model]:
        runs = [run for run in all_runs() if _matches(run, query) and adapter_files(run)]
        return [_model(run) for run in window.of(sorted(runs, key=lambda run: run.created, reverse=True))]

    def models_starting_with(self, prefixes: Sequence[str]) -> list[ModelDetails]:
        return [_model_details(run) for run in _starting_with(prefixes) if adapter_files(run)]

    def model_files(self, model: Model) -> list[Artifact]:
        return [artifact for run in _starting_with([model.id]) for artifact in _artifacts(run)]


def _starting_with(prefixes: Sequence[str]) -> list[Run]:
    starts = (*prefixes, *(f"local-{prefix}" for prefix in prefixes))
    return [run for run in all_runs() if run.id.startswith(starts)]


def _matches(run: Run, query: Query) -> bool:
    def among(value: str, wanted: Sequence[str]) -> bool:
        return not wanted or value in wanted

    def holds(text: str | None, *places: str) -> bool:
        return not text or any(text.casefold() in place.casefold() for place in places)

    return (
        among(run.project, query.project_ids)
        and among(run.user, query.user_ids)
        and among(run.status, query.statuses)
        and among("training", query.types)
        and query.task_id in (None, run.id)
        and (query.framework or FRAMEWORK).lower() == FRAMEWORK.lower()
        and query.archived != "only"
        and set(query.tags) <= set(run.tags)
        and holds(query.name, run.name)
        and holds(query.text, run.name, run.id, *run.tags)
        and (query.since is None or _time(run.created) >= query.since)
        and (query.until is None or _time(run.created) <= query.until)
    )


def _task(run: Run) -> Task:
    return Task(
        id=run.id,
        name=run.name,
        status=run.status,
        project=run.project,
        type="training",
        tags=run.tags,
        user=run.user,
        comment="",
        archived=False,
        created=_time(run.created),
        last_update=_time(run.updated),
    )


def _record(run: Run) -> TaskRecord:
    details = TaskDetails(
        **dict(_task(run)),
        status_reason=run.status_reason or None,
        started=_time(run.created),
        completed=_time(run.finished) if run.finished else None,
        step=run.step,
        total_steps=run.total_steps,
    )
    return TaskRecord(
        details=details,
        parameters={PARAMETER_SECTION: run.parameters},
        metrics=[summarise(*name, points) for name, points in _series(run.id).items()],
        artifacts=(artifacts := _artifacts(run)),
        output_model_ids=[run.id] if artifacts else [],
    )


def _series(run_id: str) -> dict[tuple[str, str], list[Point]]:
    series: dict[tuple[str, str], list[Point]] = {}
    for point in history.metric_points(run_id):
        series.setdefault((point.metric, point.variant), []).append(Point(point.step, point.value))
    return series


def _artifacts(run: Run) -> list[Artifact]:
    return [
        Artifact(
            key=path.name,
            type="file",
            mode="output",
            uri=path.as_uri(),
            size_bytes=path.stat().st_size,
            timestamp=_time(path.stat().st_mtime),
        )
        for path in adapter_files(run)
    ]


def _model(run: Run) -> Model:
    return Model(
        id=run.id,
        name=run.name,
        project=run.project,
        framework=FRAMEWORK,
        tags=run.tags,
        task_id=run.id,
        url=Path(run.output).as_uri(),
        archived=False,
        created=_time(run.finished or run.created),
    )


def _model_details(run: Run) -> ModelDetails:
    text = Path(run.output, "adapter_config.json").read_text(encoding="utf-8", errors="replace")
    try:
        configuration = json.loads(text)
    except ValueError:
        configuration = text
    return ModelDetails(
        **dict(_model(run)), comment="", metadata=model_metadata(run), configuration=configuration, labels={}
    )


def model_metadata(run: Run) -> dict[str, Any]:
    figures = {key: (run.result or {}).get(key) for key in ("steps", "final_loss", "eval_loss")}
    metadata = {"base_model": run.parameters.get("model"), **figures}
    return {key: value for key, value in metadata.items() if value is not None}


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
