"""Puts a run on a ClearML queue, after checking it here and making its inputs reachable for a worker."""

import os
import shlex
from collections.abc import Set
from pathlib import Path
from typing import Any

from clearml_ops.domain.entities import DATASET_SCHEME
from clearml_ops.sources.datasets import upload_dataset
from clearml_ops.sources.lookup import server_source
from clearml_ops.sources.queues import enqueue, find_queue
from clearml_ops.sources.server import ServerSource
from clearml_ops.tracking.facts import gather_facts
from clearml_ops.tracking.script import UserCode, upload_package
from clearml_ops.tracking.tasks import create_once, create_task
from lora_ops.architectures.lora import LoraSpec
from lora_ops.data.digests import files_digest
from lora_ops.data.folders import data_files
from lora_ops.data.images import ImageSource
from lora_ops.data.sources import STDIN, as_list
from lora_ops.evaluation.function_names import functions_in, without_folder
from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.launch.function_flags import SCORE_SETTINGS, function_flags, scores_of
from lora_ops.launch.objective import learning_rate_for, objective_for
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest, TrainSettings
from lora_ops.launch.settings_sources import settings_for
from lora_ops.launch.training_data import load_training_data
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.teacher import find_teacher, require_same_tokens
from lora_ops.training.state import TrainingState
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import by_front_end, command, flag
from mlkit_core.store.run_file import recorded_run
from mlkit_core.store.runs import runs_starting_with
from mlkit_core.text import digest_of


def enqueue_run(request: TrainRequest, queue_name: str, progress: Progress) -> TrainResult:
    """Check the settings and the data as training would, upload local files, and enqueue a task for an agent."""
    source = server_source()
    with progress.collecting_warnings() as warnings:
        _check_flags_for_queue(request, progress)
        queue = find_queue(source.client, queue_name, progress)
        name_from_output = Path(request.output or "").name or None
        settings, pretrained = settings_for(request, None, name_from_output, progress)
        # These are the settings whose values on the task differ from those that were given here.
        changes = _reachable_model(request, settings, pretrained)
        changes |= {setting: list(map(without_folder, getattr(settings, setting))) for setting in SCORE_SETTINGS}
        code = _user_code(settings)
        if settings.teacher:
            changes["teacher"] = _reachable_teacher(settings.teacher, pretrained)
        if pretrained.spec.exact and not pretrained.adapter:
            settings.pick(LoraSpec).check_targets(pretrained.spec)
        data = load_training_data(settings, pretrained, TrainingState.new(""), progress)
        with UserFunctions(functions_in(scores_of(settings)), settings.function_timeout, progress) as functions:
            functions.use_columns_of(data.scored_prompts)
        changes["objective"] = objective_for(settings.objective, data.dataset)
        changes["lr"] = learning_rate_for(settings, changes["objective"])
        changes |= _reachable_data(source, settings, data.image_sources, progress)

    upload_package(source.client)
    name = settings.name or f"{Path(pretrained.name).name} on {Path(as_list(settings.data)[0]).name}"
    parameters = settings.model_dump(mode="json") | changes | {"name": name}
    facts = gather_facts()

    def create(system_tags: list[str]) -> str:
        return create_task(
            source.client,
            name=name,
            project=settings.project,
            tags=settings.tag,
            parameters=parameters,
            facts=facts,
            code=code,
            system_tags=system_tags,
        )

    task_id = create_once(source.client, request.request_key(), create)
    status = enqueue(source.client, task_id, queue, only_a_draft=True)
    follow = by_front_end(command_line=" --follow", tool="")
    progress.note(f"Follow it with: {command('tasks logs')} {task_id}{follow}")
    fields = data.counts() | {"warnings": warnings, "objective": changes["objective"]}
    return TrainResult(task_id=task_id, status=status, adapter=task_id, clearml_task_id=task_id, **fields)


def _check_flags_for_queue(request: TrainRequest, progress: Progress) -> None:
    """Raise for a flag that makes no sense on a worker, and warn of one that means less there."""
    if request.resume:
        hint = f"To resume a job, run: {command('tasks update')} ID {flag('--clearml-queue', 'NAME')}"
        raise _conflicts_with_queue("--resume", hint)
    if request.queue:
        raise _conflicts_with_queue("--queue", "Leave it out.")
    if request.trust_remote_code:
        raise _conflicts_with_queue("--trust-remote-code", "Leave it out.")
    if not request.track:
        hint = f"Leave {flag('--track', False)} out."
        raise BadInput("invalid_argument", "A run on a ClearML queue is always tracked.", hint)
    if STDIN in as_list(request.data) + as_list(request.eval_data):
        raise BadInput("invalid_argument", "A worker cannot read this standard input.", "Save the data as a file.")
    if request.output:
        progress.warn(
            f"{flag('--output')} only names the run: its adapter goes to ClearML. "
            f"Get it with: {command('models download')}"
        )


def _conflicts_with_queue(flag_name: str, hint: str) -> BadInput:
    return BadInput("invalid_argument", f"{flag(flag_name)} cannot be used with {flag('--clearml-queue')}.", hint)


def _reachable_model(request: TrainRequest, settings: TrainSettings, pretrained: Pretrained) -> dict[str, Any]:
    """Return the settings that must change for a worker to load the model and the adapter, or raise if it cannot.

    The model must be on the Hub. A local adapter is replaced by the id of the ClearML task that trained it.
    """
    _require_on_hub(pretrained.name, "model")
    if not pretrained.adapter or not Path(str(settings.adapter)).is_absolute():
        return {}

    recorded = recorded_run(pretrained.adapter.folder)
    if recorded.checkpoint_step is not None:  # Its run's id would give the worker other weights.
        message = f"The checkpoint is only in {pretrained.adapter.folder}, which a worker cannot read."
        save = f"{command('optimize cancel')} ID {flag('--save', True)}"
        hint = f"Continue a finished adapter. To finish a stopped run: {save}"
        raise BadInput("model_not_reachable", message, hint)
    run_id = recorded.task_id or request.adapter
    runs = runs_starting_with(run_id) if run_id else []
    if not runs or not runs[0].clearml_id:
        message = f"The adapter is only in {pretrained.adapter.folder}, which a worker cannot read."
        hint = f"Send its run with {command('tasks push')}, or give a ClearML model's id."
        raise BadInput("model_not_reachable", message, hint)
    return {"adapter": runs[0].clearml_id}


def _require_on_hub(name: str, role: str) -> None:
    if Path(name).is_absolute():
        message = f"The {role} is only in {name}, which a worker cannot read."
        upload = f"hf upload OWNER/NAME {shlex.quote(name)} --private"
        hint = f"Upload it to the Hub, pass its Hub id, and give the workers an HF_TOKEN. To upload it, run: {upload}"
        raise BadInput("model_not_reachable", message, hint)


def _reachable_teacher(name: str, student: Pretrained) -> str:
    """Return the teacher's Hub id, after checking that a worker can load it and that it suits the student."""
    teacher = find_teacher(name)
    if teacher.adapter:
        message = f"The teacher's adapter is only in {teacher.adapter.folder}, which a worker cannot read."
        hint = f"Merge it with {command('optimize merge')}, upload that model to the Hub, and pass its Hub id."
        raise BadInput("model_not_reachable", message, hint)
    _require_on_hub(teacher.name, "teacher")
    require_same_tokens(teacher, student)
    return teacher.name


def _user_code(settings: TrainSettings) -> UserCode:
    """Return the files of the run's functions, and the flags with which a worker runs them."""
    paths = {Path(function.file) for function in functions_in(scores_of(settings))}
    files = {path.name: path.read_bytes() for path in sorted(paths)}
    if len(files) < len(paths):
        message = "Two of the Python files have the same name, and a worker keeps them in one folder."
        raise BadInput("invalid_argument", message, "Rename one of them.")
    return UserCode(files, function_flags(settings, with_folders=False))


def _reachable_data(
    source: ServerSource, settings: TrainSettings, images: Set[ImageSource], progress: Progress
) -> dict[str, Any]:
    """Upload the local data and template, and return the settings that name them, as a worker can read them."""
    changes = {}
    for name in ("data", "eval_data", "chat_template"):
        locations = as_list(getattr(settings, name))
        reachable = [_upload_if_local(source, location, images, settings.project, progress) for location in locations]
        if reachable:
            changes[name] = reachable[0] if len(reachable) == 1 else reachable
    return changes


def _upload_if_local(
    source: ServerSource, location: str, images: Set[ImageSource], project: str, progress: Progress
) -> str:
    """Upload a local file or folder with its images as a Dataset, and return clearml://ID. Leave anything else."""
    path = Path(location)
    if not path.is_absolute():  # Local paths in the settings have been made absolute.
        return location
    files = data_files([location], progress.warn, progress)
    # A file's suffix, and in a folder its name, decide how it is read, so they are part of the digest.
    names = [str(Path(each).relative_to(path)) for each in files] if path.is_dir() else path.suffixes[-2:]
    folder = path if path.is_dir() else path.parent
    image_files = _image_files([image for image in images if image.data_file in files], folder)
    names += [str(Path(each).relative_to(folder)) for each in image_files]
    files += image_files
    digest = f"{files_digest(files)}-{digest_of(str(names))[:8]}"
    return DATASET_SCHEME + upload_dataset(source, path, files, digest, project, progress)


def _image_files(images: list[ImageSource], folder: Path) -> list[str]:
    """Return the files that the rows name, or raise if a worker would not find one at the same relative path."""
    files = set()
    for image in images:
        if image.file is None or not image.file.is_file():
            continue
        file = os.path.normpath(image.file)
        if not image.has_relative_path or not Path(file).is_relative_to(folder):
            message = f"{image.data_file} names the image {image.name}, which a worker would not find there."
            hint = f"Keep the images in {folder} or below it, and give their paths relative to the data's file."
            raise BadInput("invalid_argument", message, hint)
        files.add(file)
    return sorted(files)
