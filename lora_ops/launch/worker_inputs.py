"""Makes a run's model, adapter and data reachable for a ClearML worker, or says why they cannot be."""

import os
import shlex
from collections.abc import Set
from pathlib import Path
from typing import Any

from clearml_ops.domain.entities import DATASET_SCHEME
from clearml_ops.sources.datasets import upload_dataset
from clearml_ops.sources.server import ServerSource
from lora_ops.data.digests import files_digest
from lora_ops.data.folders import data_files
from lora_ops.data.images import ImageSource
from lora_ops.data.sources import as_list
from lora_ops.launch.settings import TrainRequest, TrainSettings
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.teacher import find_teacher, require_same_tokens
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.run_file import recorded_run
from mlkit_core.store.runs import runs_starting_with
from mlkit_core.text import digest_of


def reachable_model(request: TrainRequest, settings: TrainSettings, pretrained: Pretrained) -> dict[str, Any]:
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


def reachable_teacher(name: str, student: Pretrained) -> str:
    """Return the teacher's Hub id, after checking that a worker can load it and that it suits the student."""
    teacher = find_teacher(name)
    if teacher.adapter:
        message = f"The teacher's adapter is only in {teacher.adapter.folder}, which a worker cannot read."
        hint = f"Merge it with {command('optimize merge')}, upload that model to the Hub, and pass its Hub id."
        raise BadInput("model_not_reachable", message, hint)
    _require_on_hub(teacher.name, "teacher")
    require_same_tokens(teacher, student)
    return teacher.name


def reachable_data(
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
