"""Trains inside a ClearML agent's job. The run reports to the job's task, and takes its settings from that task."""

import shutil
from typing import Any

from clearml_ops.domain.entities import PARAMETER_SECTION, SCRIPT_PARAMETER_SECTION
from clearml_ops.tracking.facts import gather_facts
from clearml_ops.tracking.job import JobTask
from clearml_ops.tracking.mirror import Adoption
from clearml_ops.tracking.uploads import require_can_upload
from lora_ops.launch.foreground import train_here
from lora_ops.launch.function_flags import SCORE_SETTINGS, with_files_of_flags
from lora_ops.launch.precedence import given_settings, merge_settings, outdated_defaults, overridden
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest, TrainSettings
from mlkit_core.errors import BadInput, explain
from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.spelling import command
from mlkit_core.store.runs import is_run_id

_TASK_IDENTITY = ("name", "project", "tag")
"""In a job, these settings come from the task's own name, project and tags, and not from its parameters."""


def train_in_job(request: TrainRequest, task_id: str, progress: Progress) -> TrainResult:
    """Train with the settings of the task `task_id`, and report any error to that task."""
    task = JobTask.find(task_id)
    # A script that gives the settings on its command line has Args of its own, which may mean something else.
    command_gives_settings = bool(request.data or request.resume)
    settings_come_from_task = task.owns_job or not command_gives_settings
    section = PARAMETER_SECTION if settings_come_from_task else SCRIPT_PARAMETER_SECTION
    try:
        with progress.collecting_warnings() as warnings:
            recorded, edits = task.parameters(section)
            if settings_come_from_task:
                parameters = _apply_edits(recorded, _known_edits(task, edits, progress), progress)
                request = _request_from_task(request, task, parameters, progress)
                _warn_of_float32_on_gpu(request, edits, progress)
            elif edits:
                names = ", ".join(f"{section}/{name}" for name in edits)
                progress.warn(f"The script's command gives the settings, so the edits to {names} were not used.")
        if task.owns_job:
            require_can_upload(task.source.client, task.id)
        adoption = Adoption(task.id, task.owns_job, task.agent_has_log, section)
        result = train_here(request, progress, adoption=adoption)
    except BaseException as error:
        if isinstance(error, BadInput) and error.code == "settings_changed" and request.resume and task.owns_job:
            error.hint = "Undo the edit, or start again: Reset the task, or clone it."
        task.report_error(explain(error))
        raise
    result.warnings = warnings + result.warnings
    return result


def _warn_of_float32_on_gpu(request: TrainRequest, edits: dict[str, Any], progress: Progress) -> None:
    """Warn if the job inherits float32, which mlkit chooses on most CPUs, and now has a GPU."""
    is_inherited = request.dtype == "float32" and "dtype" not in edits and not request.resume
    if is_inherited and request.device != "cpu" and gather_facts()["gpu_count"]:
        progress.warn("Args/dtype is float32, which is slow on this worker's GPU. Set it to auto to get 16 bits.")


def _known_edits(task: JobTask, edits: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the edits that name a training setting. If mlkit is the whole job, any other edit is an error."""
    if task.owns_job:
        if unknown := sorted(edits.keys() - TrainSettings.model_fields.keys()):
            message = f"Args/{unknown[0]} is not a setting of {command('optimize train')}."
            raise BadInput("unknown_argument", message, "Remove or rename it.")
        if stray := task.stray_parameters():
            progress.warn(f"Only the section Args is read, so these were not used: {', '.join(stray)}.")
    known = {name: value for name, value in edits.items() if name in TrainSettings.model_fields}
    if known:
        progress.note("From the task: " + ", ".join(f"{name}={value}" for name, value in known.items()))
    return known


def _apply_edits(recorded: dict[str, Any], edits: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the recorded settings with the edits applied. A setting that was emptied is left out, to be chosen again.

    The job runs with the values that Args show, even a default that depends on an edited setting, such as alpha. That
    is because a value that was left alone cannot be told from one that ClearML's optimizer chose again.
    """
    emptied = {name for name, value in edits.items() if value is None}
    inherited = {name: value for name, value in recorded.items() if value is not None and name not in emptied}
    given = {name: value for name, value in edits.items() if name not in emptied}
    settings = overridden(inherited, given)
    for name in sorted(inherited.keys() - settings.keys()):
        progress.warn(f"Args/{name} was not used, because an edited setting takes its place.")
    for name in sorted(outdated_defaults(inherited, given) & inherited.keys()):
        progress.warn(
            f"Args/{name} stays {inherited[name]}, the default for the settings before the edit. "
            "Empty it to get the default for the edited settings."
        )
    return settings


def _request_from_task(
    request: TrainRequest, task: JobTask, parameters: dict[str, Any], progress: Progress
) -> TrainRequest:
    """Return the request with the task's parameters, which take precedence over the command line's flags."""
    settings = merge_settings(request.model_dump(exclude_unset=True), task=parameters) | {"track": True}
    if task.owns_job and not request.output:
        settings = {name: value for name, value in settings.items() if name not in _TASK_IDENTITY}
        settings |= _prepare_job_folder(task, progress)
    merged = TrainRequest.parse(settings, lambda name: f"Args/{name}")
    for setting in SCORE_SETTINGS:
        if scores := getattr(merged, setting):
            merged = merged.model_copy(
                update={setting: with_files_of_flags(setting, scores, getattr(request, setting))}
            )

    for name, value in given_settings(request).items():
        if name in parameters and name not in _TASK_IDENTITY and getattr(merged, name) != value:
            progress.warn(f"Args/{name} is {parameters[name]}, and takes precedence over the command's {value}.")
    return merged


def _prepare_job_folder(task: JobTask, progress: Progress) -> dict[str, Any]:
    """Put the task's checkpoint, if any, into a fresh output folder. Return the settings that resume or start there."""
    folder = home_folder("jobs") / task.id
    # Only the checkpoint on the task counts. One that is left on this worker would outlive a Reset.
    shutil.rmtree(folder, ignore_errors=True)
    if task.fetch_checkpoint(folder, progress):
        return {"output": str(folder), "resume": True}
    details = task.record.details
    return {
        "output": str(folder),
        "resume": False,
        "name": details.name,
        "project": details.project or "mlkit",
        "tag": [tag for tag in details.tags if not is_run_id(tag)],
    }
