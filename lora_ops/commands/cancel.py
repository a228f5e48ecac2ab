"""Handles `optimize cancel`.

The request to stop is left in the local store or on the server, and the run polls for it. A run that is asked to save
ends as it would after its last step. To save a run that has already stopped, it is resumed for that alone.
"""

import time
from pathlib import Path

from clearml_ops.domain.entities import CHECKPOINT, ENDED, SAVE_TAG, SUCCEEDED, TaskDetails
from clearml_ops.server.settings import find_settings
from clearml_ops.sources.interface import Source, TaskRecord
from clearml_ops.sources.lookup import adapter_reference, find_task, read_task, resolve_name, server_source
from clearml_ops.sources.names import is_path
from lora_ops.commands.requests import CancelRequest
from lora_ops.commands.results import CancelResult
from lora_ops.launch.settings import TrainRequest
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, Failed, Misconfigured, Unavailable
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.runs import ALIVE, StopRequest, find_run, latest_run_in, request_stop, runs_starting_with

POLL_SECONDS = {"local": 0.2, "clearml": 1.0}
SHORTEST_SURE_PREFIX = 8


def cancel(request: CancelRequest, progress: Progress) -> CancelResult:
    """Ask a run to stop, and wait until it has."""
    source, record = _find_task_to_stop(_id_of(request.task_id))
    task_id = record.details.id
    if source.name == "local":
        request_stop(task_id, StopRequest.SAVE if request.save else StopRequest.STOP)
    elif record.details.status in ALIVE:
        _stop_on_server(record.details, request)
    record = _wait_until_stopped(source, task_id, request.timeout, progress)

    if request.save and record.details.status not in SUCCEEDED:
        record = _save_from_checkpoint(record, request.timeout, progress)
    task = record.details
    adapter = adapter_reference(record)
    if request.save and not adapter:
        message = f"The run is {task.status}, and its folder holds no trained weights of that run."
        hint = f"If you moved the folder, resume the run there. See what it did with: {command('tasks logs')} {task.id}"
        raise Failed("nothing_to_save", message, hint)
    if request.save:
        progress.warn_all(task.warnings)
    return CancelResult(
        task_id=task.local_id or task.id,
        clearml_task_id=task.clearml_id,
        status=task.status,
        step=task.step or 0,
        reason=task.status_reason,
        adapter=adapter,
    )


def _stop_on_server(task: TaskDetails, request: CancelRequest) -> None:
    if not request.may_change_clearml:
        message = "The run is on another machine, and this MCP server may not change tasks in ClearML."
        hint = "Tell the user that the server must be restarted with the toolset manage."
        raise BadInput("read_only", message, hint)
    client = server_source().client
    is_training = task.status == "in_progress" and task.local_id is not None
    if request.save and is_training:
        # An Abort would make the agent mark the task as stopped, however the run ends.
        client.call("tasks.update_tags", ids=[task.id], add_tags=[SAVE_TAG], remove_tags=[])
    else:
        client.call("tasks.stop", task=task.id, status_reason="Cancelled with mlkit.")


def _save_from_checkpoint(record: TaskRecord, timeout: float, progress: Progress) -> TaskRecord:
    """Finish a run that has stopped or failed, and return its new record. One that took no step stays as it is."""
    # These imports take a third of a second, for which a plain request to stop need not wait.
    from lora_ops.launch.detached import start_detached
    from lora_ops.training.state import has_trained_weights, read_state

    task = record.details
    if any(artifact.key == CHECKPOINT for artifact in record.artifacts):
        message = f"The job is {task.status}, and only a worker can finish it."
        if task.status == "stopped":
            message += " Its id already works as an adapter."
        enqueue = f"{command('tasks update')} {task.id} {flag('--clearml-queue', 'NAME')}"
        hint = f"Enqueue it again, and once it trains, cancel it with {flag('--save', True)}. To enqueue it: {enqueue}"
        raise BadInput("run_unfinished", message, hint)
    runs = runs_starting_with(task.local_id or task.id)
    if not runs:
        return record
    run = runs[0]
    output = Path(run.output)
    state = read_state(output)
    if state is None or state.task_id != run.id or not has_trained_weights(state, output):
        return record

    progress.note("Loading the run's checkpoint, to save its adapter")
    start_detached(TrainRequest(output=run.output, resume=True, detach=True, only_save=True))
    local_source, _ = find_task("local", run.id)
    saved = _wait_until_stopped(local_source, run.id, timeout, progress)
    if saved.details.status != "completed":
        message = f"The adapter was not saved. {saved.details.status_reason}"
        raise Failed("task_failed", message, f"Read the run's log with: {command('tasks logs')} {run.id}")
    return saved


def _id_of(reference: str) -> str:
    """Return the id that a name or a folder stands for. The start of a local run's id needs no server."""
    if is_path(reference) and (run := latest_run_in(permitted(reference).resolve())):
        return run.id
    begins_local_id = bool(runs_starting_with(reference))
    if begins_local_id and len(reference) >= SHORTEST_SURE_PREFIX:
        return reference
    try:
        return resolve_name("auto", reference)
    except (Unavailable, Misconfigured):
        if not begins_local_id:
            raise
        return reference  # A run on this machine can be stopped whatever the server's state.


def _find_task_to_stop(reference: str) -> tuple[Source, TaskRecord]:
    """Return the run and the source through which to stop it.

    A run that is alive on this machine is stopped here, whatever the server's state. So is one that has no ClearML
    task, or that was named by its local id. Any other run may be in the hands of an agent.
    """
    is_local = False
    if runs := runs_starting_with(reference):
        run = runs[0]
        is_local = run.status in ALIVE or not run.clearml_id or run.id.startswith(reference)
    if is_local or not find_settings():
        return find_task("local", find_run(reference).id)
    return find_task("auto", reference)


def _wait_until_stopped(source: Source, task_id: str, timeout: float, progress: Progress) -> TaskRecord:
    """Poll a task until it has ended or is a draft, and return its record."""
    deadline = time.monotonic() + timeout
    while True:
        record = read_task(source, task_id)
        task = record.details
        if task.status in (*ENDED, "created"):
            return record
        if time.monotonic() >= deadline:
            message = f"{task.id} has been asked to stop, and is still finishing its step."
            raise Unavailable("still_stopping", message, f"Run {command('optimize cancel')} again to keep waiting.")
        progress.check_stop()
        time.sleep(POLL_SECONDS[source.name])
