"""Handles `tasks update` and `models update`. A run that is in both the local store and ClearML changes in both."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from clearml_ops.commands.models import model_info
from clearml_ops.commands.requests import Changes, UpdateModelRequest, UpdateTaskRequest
from clearml_ops.commands.results import ModelInfo, TaskInfo
from clearml_ops.commands.tasks import task_info
from clearml_ops.domain.entities import CHECKPOINT, ENDED, PARAMETER_SECTION, SAVE_TAG
from clearml_ops.server.client import Client
from clearml_ops.server.settings import find_settings
from clearml_ops.sources.interface import Source, TaskRecord
from clearml_ops.sources.lookup import find_task, not_in_clearml, read_task, server_source
from clearml_ops.sources.model_lookup import find_models
from clearml_ops.sources.queues import enqueue, find_queue
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.mirrors import find_link
from mlkit_core.store.runs import ALIVE, Run, runs_starting_with, update_run

if TYPE_CHECKING:
    from clearml_ops.sources.server import ServerSource

_SETTINGS_WITH_PATHS = ("model", "adapter", "data", "eval_data", "chat_template")
_ONLY_LOCAL_WARNING = "Only the local record was changed, and not the one in ClearML."


def update_task(request: UpdateTaskRequest, progress: Progress) -> TaskInfo:
    """Rename, tag, archive or enqueue a task, and return its new state."""
    source, task = find_task(request.source, request.task_id)
    details = task.details
    if request.archive and details.status not in (*ENDED, "created"):
        message = f"The task is {details.status}, so it cannot be archived yet."
        raise BadInput("run_in_progress", message, f"Stop it with: {command('optimize cancel')} {details.id}")

    with progress.collecting_warnings() as warnings:
        if request.clearml_queue:
            if not details.clearml_id:
                raise not_in_clearml(details.id)
            source = server_source()  # Once the task is enqueued, only the server knows its state.
            _update_and_enqueue(source, details.clearml_id, request.clearml_queue, request, progress)
        elif details.clearml_id:
            if _should_update_server(source, request):
                _update_on_server(server_source().client, "task", details.clearml_id, request)
            else:
                progress.warn(_ONLY_LOCAL_WARNING)
        for run in runs_starting_with(details.id):
            _update_locally(run, request)
    info = task_info(source, read_task(source, details.id))
    return info.model_copy(update={"warnings": info.warnings + warnings})


def update_model(request: UpdateModelRequest, progress: Progress) -> ModelInfo:
    """Rename, tag, archive or publish a model, and return its new state."""
    source, found = find_models(request.source, request.model_id)
    model = found.main_model()
    if not model:
        hint = f"List the models with: {command('models list')}"
        raise NotFound("model_not_found", f"The task {request.model_id} has made no model.", hint)
    clearml_id = _clearml_model_id(source, model.id)
    if request.publish and not clearml_id:
        raise not_in_clearml(model.id)

    if clearml_id:
        if request.publish or _should_update_server(source, request):
            _update_model_on_server(server_source(), clearml_id, request)
        else:
            progress.warn(_ONLY_LOCAL_WARNING)
    if source.name == "local":
        for run in runs_starting_with(model.id):
            _update_locally(run, request)

    if request.publish:  # Only the server's record shows that a model is published.
        return model_info("clearml", clearml_id)
    return model_info(source.name, model.id)


def require_runnable(task: TaskRecord, progress: Progress, edited: Sequence[str] = ()) -> None:
    """Raise if an agent cannot run the task, and warn of settings that name paths which a worker may lack.

    `edited` names the parameters, such as Args/data, that the worker will get other values for.
    """
    if not task.entry_point:
        message = f"The task {task.details.id} has no script, so an agent cannot run it."
        hint = f"Start it again with: {command('optimize train')} {flag('--clearml-queue', 'NAME')}"
        raise BadInput("not_runnable", message, hint)
    settings = task.parameters.get(PARAMETER_SECTION, {})
    for name in _SETTINGS_WITH_PATHS:
        if f"{PARAMETER_SECTION}/{name}" in edited:
            continue
        if path := _first_local_path(settings.get(name)):
            progress.warn(f"Its {name} is {path}, so the job fails on a worker that does not have that path.")
    ran_in_float32_on_cpu = task.gpu_count == 0 and settings.get("dtype") == "float32"
    if ran_in_float32_on_cpu and f"{PARAMETER_SECTION}/dtype" not in edited:
        progress.warn(
            "It ran on a CPU, and its dtype stays float32, which is slow on a GPU. A clone can set dtype=auto."
        )


def _first_local_path(setting: object) -> str | None:
    """Return the first absolute path, or "-" for standard input, in a setting that holds one value or a list."""
    values = setting if isinstance(setting, list) else [setting]
    for text in map(str, values):
        if text.startswith("/") or text == "-":
            return text
    return None


def _clearml_model_id(source: Source, model_id: str) -> str | None:
    """Return the id that a model has on the server, or None for a local adapter that was never sent."""
    if source.name == "clearml":
        return model_id
    link = find_link(model_id)
    return link.model_id if link else None


def _should_update_server(source: Source, request: Changes) -> bool:
    """Return whether a change also goes to ClearML: it does unless no server is set up or --source is local."""
    return source.name == "clearml" or (request.source == "auto" and find_settings() is not None)


def _update_and_enqueue(
    server: "ServerSource", task_id: str, queue_name: str, changes: Changes, progress: Progress
) -> None:
    queue = find_queue(server.client, queue_name, progress)
    task = read_task(server, task_id)
    require_runnable(task, progress)
    _update_on_server(server.client, "task", task_id, changes)
    if SAVE_TAG in task.details.tags and task.details.status not in ALIVE:
        # The job ended before it heard that request, which would otherwise end it again at once.
        server.client.call("tasks.update_tags", ids=[task_id], remove_tags=[SAVE_TAG])
    status = enqueue(server.client, task_id, queue)

    has_run_before = bool(task.details.local_id)
    has_checkpoint = any(artifact.key == CHECKPOINT for artifact in task.artifacts)
    if status == "queued" and has_run_before and not has_checkpoint:
        progress.warn(
            f"The task holds no checkpoint, so the job starts from step 0 as a new run. Follow it by {task_id}."
        )


def _update_model_on_server(server: "ServerSource", model_id: str, request: UpdateModelRequest) -> None:
    _update_on_server(server.client, "model", model_id, request)
    if request.publish and not server.models_starting_with([model_id])[0].published:
        server.client.call_once("models.set_ready", model=model_id, publish_task=False)


def _update_on_server(client: Client, kind: Literal["task", "model"], clearml_id: str, changes: Changes) -> None:
    """Apply the changes to a task or a model, whose endpoints differ only in that word."""
    service = f"{kind}s"
    if changes.name:
        client.call(f"{service}.update", **{kind: clearml_id}, name=changes.name)
    if changes.add_tag or changes.remove_tag:
        endpoint = f"{service}.update_tags"
        client.call(endpoint, ids=[clearml_id], add_tags=changes.add_tag, remove_tags=changes.remove_tag)
    if changes.archive is not None:
        action = "archive_many" if changes.archive else "unarchive_many"
        if failures := client.call(f"{service}.{action}", ids=[clearml_id]).get("failed"):
            message = f"ClearML refused to archive it: {failures[0]['error']['msg']}."
            raise BadInput("server_refused", message, "Check its state.")


def _update_locally(run: Run, changes: Changes) -> None:
    with_added_tags = dict.fromkeys([*run.tags, *changes.add_tag])
    tags = [tag for tag in with_added_tags if tag not in changes.remove_tag]
    archived = run.archived if changes.archive is None else changes.archive
    update_run(run.id, name=changes.name or run.name, tags=json.dumps(tags), archived=archived)
