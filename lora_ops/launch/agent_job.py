"""A run inside a ClearML agent's job. It adopts the job's task, and takes its settings from the task's parameters."""

import shutil

from clearml_ops.tracking.job import JobTask
from clearml_ops.tracking.mirror import Adoption
from lora_ops.launch.foreground import train_here
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest, TrainSettings
from lora_ops.launch.settings_files import edited, overridden
from lora_ops.training.state import BEST_FILE, CHECKPOINT_FILE
from mlkit_core.errors import BadInput, explain
from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.store.runs import runs_starting_with

_OF_THE_TASK = ("name", "project", "tag")


def train_in_job(request: TrainRequest, task_id: str, progress: Progress) -> TrainResult:
    task = JobTask.find(task_id)
    if not task.is_mlkits and any(run.status == "completed" for run in runs_starting_with(task.id)):
        return train_here(request, progress, parent=task.id)  # a script's later runs are tasks of their own
    adoption = Adoption(task.id, task.is_mlkits, task.agent_has_log, [CHECKPOINT_FILE, BEST_FILE])
    try:
        with progress.collecting_warnings() as warnings:
            request = _with_parameters(request, task, progress)
        result = train_here(request, progress, adoption=adoption)
    except BaseException as error:
        task.report(explain(error))
        raise
    result.warnings[:0] = warnings
    return result


def _with_parameters(request: TrainRequest, task: JobTask, progress: Progress) -> TrainRequest:
    recorded, changes = task.parameters()
    if task.is_mlkits:
        if unknown := sorted(changes.keys() - TrainSettings.model_fields.keys()):
            raise BadInput(
                "unknown_argument", f"Args/{unknown[0]} is not a setting of optimize train.", "Remove or rename it."
            )
        if stray := task.stray_parameters():
            progress.warn(f"Only the section Args is read, so these were not used: {', '.join(stray)}.")
    changes = {name: value for name, value in changes.items() if name in TrainSettings.model_fields}
    if changes:
        progress.note("From the task: " + ", ".join(f"{name}={value}" for name, value in changes.items()))
    kept = {
        name: value for name, value in recorded.items() if value is not None and changes.get(name, value) is not None
    }
    settings = edited(kept, {name: value for name, value in changes.items() if value is not None})
    settings = overridden(request.model_dump(exclude_unset=True), settings) | {"track": True}
    if task.is_mlkits and not request.output:
        folder, details = home_folder("jobs") / task.id, task.record.details
        shutil.rmtree(folder, ignore_errors=True)  # the task's own checkpoint counts, which a Reset has removed
        settings |= {"output": str(folder), "resume": task.fetch_checkpoint(folder, progress)}
        settings = {name: value for name, value in settings.items() if name not in _OF_THE_TASK}
        if not settings["resume"]:
            tags = [tag for tag in details.tags if not tag.startswith("local-")]
            settings |= {"name": details.name, "project": details.project or "mlkit", "tag": tags}
    return TrainRequest.parse(settings, lambda name: f"Args/{name}")
