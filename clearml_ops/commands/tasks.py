"""Handles the operations that read one task: `tasks show`, `params`, `artifacts`, `logs` and `wait`."""

import math
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

from clearml_ops.commands.requests import ArtifactsRequest, LogsRequest, TaskRequest, WaitRequest
from clearml_ops.commands.results import Artifacts, FinishedTask, Log, Parameters, TaskInfo
from clearml_ops.domain.entities import ENDED, LogLine, TaskDetails
from clearml_ops.server.settings import find_settings
from clearml_ops.sources.interface import Source, TaskRecord
from clearml_ops.sources.local import LocalSource
from clearml_ops.sources.lookup import adapter_reference, failure_status, find_task, read_task
from mlkit_core.errors import Failed, MlkitError, Unavailable
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.history import SINGLE_VALUES
from mlkit_core.store.runs import runs_starting_with
from mlkit_core.units import format_duration

FOLLOW_SECONDS = 1.0
MAX_LOG_DELAY = timedelta(seconds=30)
"""A log line may reach the server this long after newer lines have."""
AGENT_SECONDS = 20
"""Once a job has ended, its log is followed until its agent's last line, or until it has been silent this long."""
_AGENTS_LAST_LINES = (
    "Process completed successfully",
    "Process terminated by user",
    "Process aborted by user",
    "Process failed, exit code",
)


def id_fields(source: Source, task: TaskRecord) -> dict[str, Any]:
    """Return the fields that say which task a result is about."""
    details = task.details
    return {
        "source": source.name,
        "task_id": details.id,
        "local_id": details.local_id,
        "clearml_id": details.clearml_id,
    }


def show_task(request: TaskRequest, progress: Progress) -> TaskInfo:
    """Return a task's current state."""
    source, task = find_task(request.source, request.task_id)
    return task_info(source, task)


def task_info(source: Source, task: TaskRecord) -> TaskInfo:
    """Return the result that describes a task, with what its own source cannot know.

    A server's task gains the id and the warnings of its local run. A local run gains the address of its task's page.
    """
    info = TaskInfo(**dict(task.details), source=source.name)
    if source.name == "clearml":
        _add_local_run(info)
        if task.run_status == "completed" and not task.output_model_ids:
            push = f"{command('tasks push')} {info.id}"
            info.warnings.append(f"Its adapter is not in ClearML. Where it was trained, run: {push}")
    elif info.clearml_id:
        with suppress(MlkitError):  # Broken ClearML settings must not keep a local run from being shown.
            settings = find_settings()
            if settings and settings.web:
                info.url = f"{settings.web}/projects/*/experiments/{info.clearml_id}"
    return info


def _add_local_run(info: TaskInfo) -> None:
    """Fill in the id and the warnings of the run in this machine's store that a server's task mirrors, if any."""
    for run in runs_starting_with(info.id):
        # A task that was reset and run again elsewhere names another run.
        if info.local_id in (None, run.id):
            info.local_id = run.id
            info.warnings = LocalSource().tasks_starting_with([run.id])[0].details.warnings


def task_parameters(request: TaskRequest, progress: Progress) -> Parameters:
    """Return a task's parameters and configuration objects."""
    source, task = find_task(request.source, request.task_id)
    configurations = source.configurations(task.details.id)
    return Parameters(**id_fields(source, task), parameters=task.parameters, configurations=configurations)


def task_artifacts(request: ArtifactsRequest, progress: Progress) -> Artifacts:
    """Return a page of a task's artifacts."""
    source, task = find_task(request.source, request.task_id)
    page = request.window().of(task.artifacts)
    counts = request.counts(len(page), len(task.artifacts))
    return Artifacts(**id_fields(source, task), artifacts=page, **counts)


def task_log(request: LogsRequest, progress: Progress) -> Log:
    """Return the end of a task's log or, with --follow, emit its lines until the task ends."""
    source, task = find_task(request.source, request.task_id)
    # The cursor counts the lines at the log's end that earlier pages have given.
    already_given = int(request.cursor or 0)
    # One line more than the page needs tells whether there are earlier lines.
    wanted = None if request.all else already_given + request.tail + 1
    fetched = source.log(task.details.id, at_least=wanted)
    end = max(0, len(fetched) - already_given)
    start = 0 if request.all else max(0, end - request.tail)
    lines = fetched[start:end]
    if request.follow:
        for line in lines:
            progress.emit(line)
        _follow_log(source, task.details.id, fetched, progress)

    has_earlier_lines = start > 0
    return Log(
        **id_fields(source, task),
        lines=[] if request.follow else lines,
        truncated=has_earlier_lines,
        total=None if has_earlier_lines else len(fetched),
        next_cursor=str(len(fetched) - start) if has_earlier_lines else None,
    )


def _follow_log(source: Source, task_id: str, known: list[LogLine], progress: Progress) -> None:
    """Emit the lines that come after `known`, until the log is whole. Polls overlap, so no late line is missed."""
    last_news = time.monotonic()
    is_complete = False
    while not is_complete and not progress.stop_requested:
        time.sleep(FOLLOW_SECONDS)
        since = max(known[0].time, known[-1].time - MAX_LOG_DELAY) if known else None
        try:
            # The status is read first, so that the last poll has all the lines.
            task = read_task(source, task_id).details
            lines = source.log(task_id, since=since)
        except Unavailable as outage:
            progress.warn(f"{outage.message} Still following.")
            continue
        new_lines = _new_lines(lines, known)
        for line in new_lines:
            progress.emit(line)
        known = lines or known
        if new_lines or task.status not in ENDED:
            last_news = time.monotonic()
        # A job ends its task before it exits, and its agent sends the last lines only then.
        awaits_agent = task.worker is not None and not _has_agents_last_line(known)
        has_waited = time.monotonic() - last_news >= AGENT_SECONDS
        is_complete = task.status in ENDED and (has_waited or not (awaits_agent or new_lines))


def _has_agents_last_line(lines: list[LogLine]) -> bool:
    return any(line.text.startswith(_AGENTS_LAST_LINES) for line in lines[-5:])


def _new_lines(lines: list[LogLine], known: list[LogLine]) -> list[LogLine]:
    """Return the lines that are not among `known`. Lines with the same time and text are told apart by their count."""
    unmatched = Counter((line.time, line.text) for line in known)
    new = []
    for line in lines:
        if unmatched[line.time, line.text] > 0:
            unmatched[line.time, line.text] -= 1
        else:
            new.append(line)
    return new


def wait_for_task(request: WaitRequest, progress: Progress) -> FinishedTask:
    """Poll a task until it ends, through any outage. Raise if it failed or was stopped, or if the time runs out."""
    deadline = time.monotonic() + (request.timeout or math.inf)
    source, record = find_task(request.source, request.task_id)
    while record.details.status not in ENDED:
        task = record.details
        _report_progress(task, progress)
        remaining = deadline - time.monotonic()
        if remaining <= 0 or progress.stop_requested:
            message = f"The task {task.id} is still {task.status}{_progress_clause(task)}."
            raise Unavailable("timeout", message, f"Wait again, or raise {flag('--timeout')}.")
        time.sleep(min(request.interval, remaining))
        try:
            record = read_task(source, task.id)
        except Unavailable as outage:
            progress.warn(f"{outage.message} Still waiting.")

    if failure := failure_status(source, record):
        raise _task_failed(record.details, failure)
    info = task_info(source, record)
    warnings = info.warnings + progress.warn_all(record.unknown_outcome_warnings())
    values = {each.variant: each.last_value for each in record.metrics if each.metric == SINGLE_VALUES}
    return FinishedTask(
        **dict(info) | {"warnings": warnings},
        adapter=adapter_reference(record),
        eval_loss=values.get("eval_loss"),
        final_loss=values.get("final_loss"),
        metrics=values,
    )


def _report_progress(task: TaskDetails, progress: Progress) -> None:
    if task.step and task.total_steps:
        speed = {"tokens/s": task.tokens_per_second, "estimated seconds left": task.estimated_seconds_left}
        known = {name: value for name, value in speed.items() if value}
        progress.advance(task.step, task.total_steps, "step", **known)


def _progress_clause(task: TaskDetails) -> str:
    """Return a clause that says how far a run is, to add to a sentence. It is empty if that is not known."""
    if not (task.step and task.total_steps and task.estimated_seconds_left):
        return ""
    time_left = format_duration(task.estimated_seconds_left)
    speed = f"{task.tokens_per_second or 0:,.0f} tokens a second, an estimated {time_left} left"
    return f", at step {task.step:,} of {task.total_steps:,} ({speed})"


def _task_failed(task: TaskDetails, failure: str) -> Failed:
    """Return the error for a task whose `failure` is "failed" or "stopped", even if it was published afterwards."""
    message = f"The task {task.id} {failure}"
    if task.status != failure:
        message += f", and was then {task.status}"
    elif task.status_reason:
        message += f": {task.status_reason.rstrip('.')}"
    return Failed(f"task_{failure}", f"{message}.", f"Read its log with: {command('tasks logs')} {task.id}")
