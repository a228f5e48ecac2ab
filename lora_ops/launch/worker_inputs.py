"""Makes a run's model, adapter and data reachable for a ClearML worker, or says why they cannot be."""

import os
import shlex
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clearml_ops.domain.entities import DATASET_SCHEME
from clearml_ops.sources.datasets import upload_dataset
from clearml_ops.sources.server import ServerSource
from lora_ops.data.digests import files_digest
from lora_ops.data.folders import data_files
from lora_ops.data.images import ImageSource
from lora_ops.data.sources import STDIN, as_list
from lora_ops.launch.settings import TrainSettings
from lora_ops.loading.adapter_lookup import id_of_adapter
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.teacher import find_teacher, require_same_tokens
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.run_file import recorded_run
from mlkit_core.store.runs import runs_starting_with
from mlkit_core.text import digest_of

DATA_SETTINGS = ("data", "eval_data", "chat_template")


@dataclass(frozen=True)
class WorkerInputs:
    """Each method returns the settings that must have other values on a task, or raises if a worker could not read."""

    source: ServerSource
    shared_folders: Sequence[str]
    """The workers have these folders too, so whatever lies in them is passed on by its path."""
    progress: Progress

    def model(self, pretrained: Pretrained) -> dict[str, Any]:
        """Pin a model on the Hub to its present commit, so that the job trains on the model that was checked here."""
        self._require_reachable(pretrained.name, "model")
        return {"model": pretrained.name, "revision": pretrained.commit}

    def adapter(self, pretrained: Pretrained, given_as: str | None) -> dict[str, Any]:
        """Name the adapter that the run continues by its id in ClearML, unless it is in a shared folder."""
        adapter = pretrained.adapter
        if adapter is None:
            return {}
        if adapter.clearml_id or self._is_shared(adapter.folder):
            return {"adapter": adapter.clearml_id or str(adapter.folder)}

        recorded = recorded_run(adapter.folder)
        if recorded.checkpoint_step is not None:  # Its run's id would give the worker other weights.
            message = f"The checkpoint is only in {adapter.folder}, which a worker cannot read."
            raise BadInput("model_not_reachable", message, f"Continue a finished adapter. {_shared_folder_hint()}")
        run_id = recorded.task_id
        if run_id is None and given_as and not Path(given_as).expanduser().is_dir():
            run_id = id_of_adapter(given_as)  # An adapter from mlkit 0.1 does not record its run.
        runs = runs_starting_with(run_id) if run_id else []
        if not runs or not runs[0].clearml_id:
            message = f"The adapter is only in {adapter.folder}, which a worker cannot read."
            hint = f"Send its run with {command('tasks push')} and give the run's id, or give a ClearML model's id. "
            hint += _shared_folder_hint()
            raise BadInput("model_not_reachable", message, hint)
        return {"adapter": runs[0].clearml_id}

    def teacher(self, name: str, student: Pretrained) -> dict[str, Any]:
        """Check that a worker can load the teacher, and that it suits the student."""
        teacher = find_teacher(name)
        if teacher.adapter and not self._is_shared(teacher.adapter.folder):
            message = f"The teacher's adapter is only in {teacher.adapter.folder}, which a worker cannot read."
            hint = f"Merge it with {command('optimize merge')}, upload that model to the Hub, and pass its Hub id."
            raise BadInput("model_not_reachable", message, f"{hint} {_shared_folder_hint()}")
        self._require_reachable(teacher.name, "teacher")
        require_same_tokens(teacher, student)
        return {"teacher": teacher.adapter_folder or teacher.name}

    def data(
        self, settings: TrainSettings, images: Set[ImageSource], names: Sequence[str] = DATA_SETTINGS
    ) -> dict[str, Any]:
        """Upload the local data and template that the settings with these names give."""
        changes = {}
        for name in names:
            locations = as_list(getattr(settings, name))
            reachable = [self._upload_if_local(location, images, settings.project) for location in locations]
            if reachable:
                changes[name] = reachable[0] if len(reachable) == 1 else reachable
        return changes

    def _is_shared(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(Path(folder).expanduser().resolve()) for folder in self.shared_folders)

    def _within_shared_folder(self, path: Path) -> Path:
        """Return a shared path as the workers see it. A link that leads into a shared folder may be only here."""
        folders = [Path(folder).expanduser().absolute() for folder in self.shared_folders]
        is_direct = ".." not in path.parts and any(map(path.is_relative_to, folders))
        return path if is_direct else path.resolve()

    def _require_reachable(self, name: str, role: str) -> None:
        if Path(name).is_absolute() and not self._is_shared(Path(name)):
            message = f"The {role} is only in {name}, which a worker cannot read."
            upload = f"hf upload OWNER/NAME {shlex.quote(name)} --private"
            hint = (
                f"{_shared_folder_hint()} Otherwise upload it to the Hub, pass its Hub id, and give the workers an "
                f"HF_TOKEN. To upload it, run: {upload}"
            )
            raise BadInput("model_not_reachable", message, hint)

    def _upload_if_local(self, location: str, images: Set[ImageSource], project: str) -> str:
        """Upload a local file or folder with its images as a Dataset, and return clearml://ID. Leave anything else."""
        path = Path(location)
        if not path.is_absolute():  # Local paths in the settings have been made absolute.
            return location
        if self._is_shared(path):
            return str(self._within_shared_folder(path))
        files = data_files([location], self.progress.warn, self.progress)
        # A file's suffix, and in a folder its name, decide how it is read, so they are part of the digest.
        names = [str(Path(each).relative_to(path)) for each in files] if path.is_dir() else path.suffixes[-2:]
        folder = path if path.is_dir() else path.parent
        image_files = _image_files([image for image in images if image.data_file in files], folder)
        names += [str(Path(each).relative_to(folder)) for each in image_files]
        files += image_files
        digest = f"{files_digest(files)}-{digest_of(str(names))[:8]}"
        return DATASET_SCHEME + upload_dataset(self.source, path, files, digest, project, self.progress)


def require_no_standard_input(sources: Sequence[str]) -> None:
    if STDIN in sources:
        raise BadInput("invalid_argument", "A worker cannot read this standard input.", "Save the data as a file.")


def _shared_folder_hint() -> str:
    return f"If the workers have that folder too, pass {flag('--shared-folder', 'DIR')}."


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
