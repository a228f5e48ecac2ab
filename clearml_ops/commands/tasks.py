"""The operations that read one task."""

import time
from collections import Counter
from datetime import timedelta

from clearml_ops.commands.lookup import find_task, find_tasks
from clearml_ops.commands.requests import ArtifactsRequest, LogsRequest, TaskRequest, WaitRequest
from clearml_ops.commands.results import Artifacts, Log, Parameters, TaskInfo
from clearml_ops.domain.entities import ENDED, SUCCEEDED, LogLine
from clearml_ops.sources.interface import Source
from mlkit_core.errors import Failed, Unavailable
from mlkit_core.progress import Progress

FOLLOW_SECONDS = 1.0
LATE_LINES = timedelta(seconds=30)
"""How long after newer lines an older one may still reach the server."""


def show_task(request: TaskRequest, progress: Progress) -> TaskInfo:
    source, task = find_task(request.source, request.task_id)
    return TaskInfo(**dict(task.details), source=source.name)


def task_parameters(request: TaskRequest, progress: Progress) -> Parameters:
    source, task = find_task(request.source, request.task_id)
    configurations = source.configurations(task.details.id)
    return Parameters(
        source=source.name, task_id=task.details.id, parameters=task.parameters, configurations=configurations
    )


def task_artifacts(request: ArtifactsRequest, progress: Progress) -> Artifacts:
    source, task = find_task(request.source, request.task_id)
    given = request.window().of(task.artifacts)
    counts = request.counts(len(given), len(task.artifacts))
    return Artifacts(source=source.name, task_id=task.details.id, artifacts=given, **counts)


def task_log(request: LogsRequest, progress: Progress) -> Log:
    source, task = find_task(request.source, request.task_id)
    later = int(request.cursor or 0)
    fetched = source.log(task.details.id, at_least=None if request.all else later + request.tail + 1)
    end = max(0, len(fetched) - later)
    start = 0 if request.all else max(0, end - request.tail)
    lines = fetched[start:end]
    if request.follow:
        for line in lines:
            progress.emit(line)
        _follow(source, task.details.id, fetched, progress)
    return Log(
        source=source.name,
        task_id=task.details.id,
        lines=[] if request.follow else lines,
        truncated=start > 0,
        total=None if start else len(fetched),
        next_cursor=str(len(fetched) - start) if start else None,
    )


def _follow(source: Source, task_id: str, known: list[LogLine], progress: Progress) -> None:
    """Each look overlaps the one before, and lines are told apart by their time, their text and their number."""
    ended = False
    while not ended and not progress.stop_requested:
        time.sleep(FOLLOW_SECONDS)
        try:
            ended = find_tasks(source, [task_id])[0].details.status in ENDED
            since = max(known[0].time, known[-1].time - LATE_LINES) if known else None
            lines = source.log(task_id, since=since)
        except Unavailable as outage:
            progress.warn(f"{outage.message} Still following.")
            ended = False
            continue
        seen = Counter((line.time, line.text) for line in known)
        for line in lines:
            seen[line.time, line.text] -= 1
            if seen[line.time, line.text] < 0:
                progress.emit(line)
        known = lines or known


def wait_for_task(request: WaitRequest, progress: Progress) -> TaskInfo:
    deadline = time.monotonic() + (request.timeout or float("inf"))
    source, record = find_task(request.source, request.task_id)
    task = record.details
    while task.status not in ENDED:
        if task.step and task.total_steps:
            progress.advance(task.step, task.total_steps)
        if (remaining := deadline - time.monotonic()) <= 0 or progress.stop_requested:
            raise Unavailable(
                "timeout", f"The task {task.id} is still {task.status}.", "Wait again, or raise --timeout."
            )
        time.sleep(min(request.interval, remaining))
        try:
            task = find_tasks(source, [task.id])[0].details
        except Unavailable as outage:
            progress.warn(f"{outage.message} Still waiting.")
    if task.status not in SUCCEEDED:
        reason = f": {task.status_reason.rstrip('.')}" if task.status_reason else ""
        raise Failed(
            f"task_{task.status}", f"The task {task.id} {task.status}{reason}.", f"See: mlkit tasks logs {task.id}"
        )
    return TaskInfo(**dict(task), source=source.name)
