"""Implements `Source` for the local store, where runs are the tasks and finished adapters are the models."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from clearml_ops.domain.entities import (
    PARAMETER_SECTION,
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
from clearml_ops.sources.interface import Query, TaskRecord
from clearml_ops.sources.local_query import FRAMEWORK, count_runs, distinct_values, matching_runs, recorded_objectives
from mlkit_core.outputs.checkpoint_adapters import successor_of
from mlkit_core.outputs.earlier import ADAPTER_FILES
from mlkit_core.outputs.hashes import is_plain_file
from mlkit_core.outputs.kinds import ADAPTER
from mlkit_core.page import Window
from mlkit_core.store import history
from mlkit_core.store.runs import Run, runs_starting_with


def adapter_files(run: Run) -> list[Path]:
    """Return the files of the run's adapter, edited or not, unless they are gone or a later run has replaced them."""
    folder = Path(run.output)
    if run.status != "completed" or run.overwritten_by():
        return []
    names = ADAPTER.present_files(folder)
    if not names:
        # None of the files is recorded as mlkit's own. Such an adapter is still shown and sent, but never deleted.
        names = [name for name in ADAPTER_FILES if is_plain_file(folder, name)]
    if "adapter_config.json" not in names:
        return []
    return [folder / name for name in sorted(names)]


def speed_fields(run: Run) -> dict[str, float | None]:
    """Return the run's rounded speed and the time that it has left, under the names that `TaskDetails` gives them."""
    step_seconds = run.seconds_per_step
    seconds_left = None
    if step_seconds and run.status == "in_progress":
        steps_left = (run.total_steps or 0) - run.step
        seconds_left = steps_left * step_seconds
    return {
        "steps_per_second": step_seconds and float(f"{1 / step_seconds:.3g}"),
        "tokens_per_second": run.tokens_per_second and round(run.tokens_per_second, 1),
        "estimated_seconds_left": seconds_left and round(seconds_left),
    }


class LocalSource:
    """Reads runs and their adapters from the SQLite store in MLKIT_HOME. `Source` describes the methods."""

    name: SourceName = "local"

    def projects(self) -> list[Project]:
        named = set(distinct_values("project"))
        parents = {str(parent) for name in named for parent in PurePosixPath(name).parents if parent.name}
        return [Project(id=name, name=name) for name in sorted(named | parents)]

    def users(self) -> dict[str, str]:
        return {user: user for user in distinct_values("user")}

    def count_tasks(self, query: Query) -> int:
        return count_runs(query)

    def list_tasks(self, query: Query, window: Window) -> list[ListedTask]:
        runs = matching_runs(query, window)
        return [ListedTask(**_task_fields(run), metrics=_selected_values(run, query)) for run in runs]

    def objectives(self, query: Query) -> dict[str, str | None]:
        return {
            run_id: objective_of({PARAMETER_SECTION: {"objective": recorded}}, is_mlkit_run=True)
            for run_id, recorded in recorded_objectives(query).items()
        }

    def tasks_starting_with(self, prefixes: Sequence[str]) -> list[TaskRecord]:
        return [_record(run) for run in _starting_with(prefixes)]

    def configurations(self, task_id: str) -> dict[str, Any]:
        return {}

    def points(self, task_id: str, metric: str) -> dict[str, list[Point]]:
        curves = history.curves(task_id, metric)
        return {variant: list(map(Point._make, curve)) for variant, curve in curves.items()}

    def log(self, task_id: str, at_least: int | None = None, since: datetime | None = None) -> list[LogLine]:
        newest_first: list[LogLine] = []
        for entry in history.log_from_end(task_id):
            logged_at = _time(entry.time)
            has_enough = at_least and len(newest_first) >= at_least
            is_too_old = since and logged_at < since
            if has_enough or is_too_old:
                break
            for text in reversed(entry.text.split("\n")):
                newest_first.append(LogLine(time=logged_at, level=entry.level, text=text))
        return newest_first[::-1]

    def count_models(self, query: Query) -> int:
        return len(self.list_models(query, Window()))

    def list_models(self, query: Query, window: Window) -> list[Model]:
        # Only the disk tells which runs still have an adapter, so the page cannot be cut in SQL.
        runs = [run for run in matching_runs(query, Window()) if adapter_files(run)]
        return [_model(run) for run in window.of(runs)]

    def models_starting_with(self, prefixes: Sequence[str]) -> list[ModelDetails]:
        return [_model_details(run) for run in _starting_with(prefixes) if adapter_files(run)]

    def model_files(self, model: Model) -> list[Artifact]:
        return [artifact for run in _starting_with([model.id]) for artifact in _artifacts(run)]


def _starting_with(prefixes: Sequence[str]) -> list[Run]:
    """Return the runs that match any of the prefixes, each of them once."""
    runs_by_id = {run.id: run for prefix in prefixes for run in runs_starting_with(prefix)}
    return list(runs_by_id.values())


def _selected_values(run: Run, query: Query) -> dict[str, float | None]:
    """Return the run's values of the metrics that the query sorts or filters by."""
    if not query.selectors:
        return {}
    by_series = {(each.metric, each.variant): each for each in _metrics(run)}
    return {str(selector): selector.value_in(by_series[selector.series]) for selector in query.selectors}


def _task_fields(run: Run) -> dict[str, Any]:
    """Return the fields that `ListedTask` and `TaskDetails` have in common."""
    return {
        "id": run.id,
        "name": run.name,
        "status": run.status,
        "project": run.project,
        "tags": run.tags,
        "user": run.user,
        "archived": run.archived,
        "clearml_id": run.clearml_id,
        "local_id": run.id,
        "type": "training",
        "comment": "",
        "created": _time(run.created),
        "last_update": _time(run.updated),
    }


def _record(run: Run) -> TaskRecord:
    warnings = list((run.result or {}).get("warnings", ()))
    if run.tracking_problem:
        warnings.append(run.tracking_problem)
    if successor := successor_of(run):
        warnings.append(f"The run {successor} has since taken over {run.output}, so this run cannot be resumed there.")
    artifacts = _artifacts(run)
    details = TaskDetails(
        **_task_fields(run) | speed_fields(run),
        status_reason=run.status_reason or None,
        started=_time(run.created),
        completed=_time(run.finished) if run.finished else None,
        step=run.step,
        total_steps=run.total_steps,
        commit=run.facts.get("commit"),
        warnings=warnings,
    )
    return TaskRecord(
        details=details,
        parameters={PARAMETER_SECTION: run.parameters},
        metrics=_metrics(run),
        artifacts=artifacts,
        output_model_ids=[run.id] if artifacts else [],
    )


def _metrics(run: Run) -> list[Metric]:
    """Return the summary of each of the run's series. The placeholder step of a single value becomes None."""
    metrics = []
    for row in history.summaries(run.id):
        fields = {key: None if value == history.SINGLE_STEP else value for key, value in dict(row).items()}
        metrics.append(Metric.model_validate(fields))
    return sorted(metrics, key=Metric.sort_key)


def _artifacts(run: Run) -> list[Artifact]:
    return [
        Artifact(
            key=str(path.relative_to(run.output)),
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
        archived=run.archived,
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
    """Return what is stored with a run's adapter as a model: its base model, steps, losses and scores."""
    result = run.result or {}
    outcome = {key: result.get(key) for key in ("steps", "reward", "kl", "final_loss", "eval_loss", "best_step")}
    metadata = {"base_model": run.parameters.get("model"), **outcome, **result.get("metrics", {})}
    return {key: value for key, value in metadata.items() if value is not None}


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
