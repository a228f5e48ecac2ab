"""Downloads artifacts, models and datasets into a folder. All of the files arrive or none, and only in that folder."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from clearml_ops.domain.entities import CHECKPOINT, ENDED, SUCCEEDED, Artifact, Model, TaskDetails
from clearml_ops.sources.datasets import fetch_dataset
from clearml_ops.sources.interface import Source
from clearml_ops.sources.lookup import find_task, server_source
from clearml_ops.sources.model_lookup import find_models
from clearml_ops.sources.transfer import fetch_checked, unpack
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, MlkitError, NotFound
from mlkit_core.files import STAGING, files_in, sole_writer, staged
from mlkit_core.home import home_folder
from mlkit_core.links import require_no_link_below
from mlkit_core.locks import waiting_for
from mlkit_core.outputs.earlier import ADAPTER_FILES
from mlkit_core.outputs.hashes import have_same_content
from mlkit_core.outputs.kinds import TEMPLATES_FOLDER
from mlkit_core.outputs.publishing import in_the_way
from mlkit_core.outputs.records import remember, remembered
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.run_file import ADAPTER_WEIGHTS, CHECKPOINT_FILE
from mlkit_core.text import digest_of

SavedFiles = dict[Path, bool]
"""This maps each file that was written to whether it was checked against a stored hash."""


class Destination(NamedTuple):
    """Says where a download goes, whether zip files are unpacked, and whether existing files may be replaced."""

    folder: Path
    extract: bool
    overwrite: bool
    is_cache: bool = False
    """This is true for one of mlkit's own folders, in which every file is a download."""


def fetch_model(reference: str, progress: Progress) -> Path:
    """Return a cached folder with a ClearML model, or with the last model that a task made.

    A model is downloaded again only if it has been uploaded again. For a stopped job, the folder has its checkpoint.
    """
    source, found = find_models("clearml", reference)
    model = found.main_model()
    if not model:
        return _fetch_checkpoint(reference, progress)
    version = digest_of(model.model_dump_json(include={"id", "url", "created", "metadata"}))
    folder = home_folder("fetched", version)
    with waiting_for(f"adapter {folder}", progress):
        has_weights = any(folder.rglob("*.safetensors"))
        was_interrupted = (folder / STAGING).exists()
        if was_interrupted or not has_weights:
            save_model(source, model, Destination(folder, extract=True, overwrite=True, is_cache=True), progress)
    return folder


def _fetch_checkpoint(reference: str, progress: Progress) -> Path:
    """Return a cached folder with the checkpoint of a stopped job. Raise for any other task without a model."""
    source, record = find_task("clearml", reference)
    artifact = next((each for each in record.artifacts if each.key == CHECKPOINT), None)
    if artifact is None or record.details.status != "stopped":
        raise _task_has_no_model(record.details)
    folder = home_folder("fetched", digest_of(artifact.model_dump_json()))
    with waiting_for(f"adapter {folder}", progress):
        if (folder / STAGING).exists() or not (folder / CHECKPOINT_FILE).exists():
            save_artifacts(
                source, [artifact], Destination(folder, extract=True, overwrite=True, is_cache=True), progress
            )
    return folder


def save_model(source: Source, model: Model | None, destination: Destination, progress: Progress) -> SavedFiles:
    """Download a model's files. Raise if there is no model, or if it has no files."""
    files = source.model_files(model) if model else []
    if not files:
        hint = f"List the models with: {command('models list')}"
        raise NotFound("model_not_found", "There are no weights under that id.", hint)
    return save_artifacts(source, files, destination, progress)


def save_artifacts(
    source: Source, artifacts: list[Artifact], destination: Destination, progress: Progress
) -> SavedFiles:
    """Download artifacts, check their hashes, and unpack those that are zip files if the destination says so."""
    relative_paths = _relative_paths(source, artifacts)
    is_one_artifact = len(artifacts) == 1
    is_one_file = is_one_artifact and not (destination.extract and relative_paths[0].name.endswith(".zip"))
    saved = {}
    with _staging_folder(destination, is_one_file) as staging:
        for artifact, relative_path in zip(artifacts, relative_paths, strict=True):
            will_unpack = destination.extract and relative_path.suffix == ".zip"
            if not will_unpack:
                _require_writable(destination, relative_path)  # This fails before a long download, and not after it.
            path = staging / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            progress.note(f"Downloading {artifact.key}")
            fetch_checked(source, artifact, path, progress)

            files = unpack(path, own_folder=not is_one_artifact) if will_unpack else [path]
            for file in files:
                name = file.relative_to(staging)
                _require_writable(destination, name)
                saved[destination.folder / name] = bool(artifact.sha256)
    return saved


def save_dataset(dataset_id: str, destination: Destination, progress: Progress) -> SavedFiles:
    """Download a dataset with its parents' files. The SDK checks every file's hash."""
    cached = fetch_dataset(server_source(), dataset_id, progress)
    names = files_in(cached)
    with _staging_folder(destination, is_one_file=False) as staging:
        for name in names:
            _require_writable(destination, name)
        shutil.copytree(cached, staging, dirs_exist_ok=True)
    return {destination.folder / name: True for name in names}


def _task_has_no_model(task: TaskDetails) -> MlkitError:
    """Return the error for a task without an output model, which says whether the task is unfinished."""
    if task.status not in SUCCEEDED:
        message = f"The task {task.id} has no adapter: its status is {task.status}."
        hint = f"Wait for it with: {command('tasks wait')} {task.id}"
        if task.status in ENDED:
            hint = f"See why with: {command('tasks show')} {task.id}"
        return BadInput("run_unfinished", message, hint)
    hint = f"List the models with: {command('models list')}"
    return NotFound("adapter_not_found", f"The task {task.id} has made no model.", hint)


def _relative_paths(source: Source, artifacts: list[Artifact]) -> list[Path]:
    """Return each artifact's place in the destination. Artifacts whose files share a name each get a folder."""
    # The key of a local artifact is its file's place in the adapter's folder.
    names = [artifact.key if source.name == "local" else _file_name(artifact) for artifact in artifacts]
    name_counts = Counter(names)
    paths = []
    for number, (artifact, name) in enumerate(zip(artifacts, names, strict=True), start=1):
        if name_counts[name] == 1:
            paths.append(Path(name))
        else:
            paths.append(Path(f"{number}-{_safe_name(artifact.key)}", name))
    return paths


def _file_name(artifact: Artifact) -> str:
    """Return the last part of the artifact's address, or else its key, as a safe file name."""
    url_path = PurePosixPath(urlsplit(artifact.uri or "").path)
    return _safe_name(unquote(url_path.name) or artifact.key)


def _safe_name(text: str) -> str:
    """Turn a server's text into one plain file name, with no leading dot, separator or control character."""
    return re.sub(r"^\.|[\x00-\x1f\x7f/\\:]", "_", text) or "_"


@contextmanager
def _staging_folder(destination: Destination, is_one_file: bool) -> Iterator[Path]:
    """Yield an empty folder whose files then move into the destination.

    With one file, --overwrite was given for that very file. With several, the server has chosen their names, so they
    replace only what mlkit downloaded earlier.
    """
    folder = destination.folder
    to_remove: list[str] = []  # `staged` reads this after the block.
    with sole_writer(folder):
        with staged(folder, to_remove) as staging:
            yield staging
            names = [str(name) for name in files_in(staging)]
            if not (is_one_file or destination.is_cache):
                _require_only_downloads_replaced(folder, staging, names)
            is_adapter = "adapter_config.json" in names and ADAPTER_WEIGHTS in names
            if destination.overwrite and is_adapter:
                to_remove.extend(_leftover_adapter_files(folder, names))
        if not destination.is_cache:
            remember(folder, names)


def _leftover_adapter_files(folder: Path, new_names: list[str]) -> list[str]:
    """Return the files of an adapter that was downloaded earlier, which would otherwise be loaded with the new one."""
    templates = [f"{TEMPLATES_FOLDER}/{name}" for name in files_in(folder / TEMPLATES_FOLDER)]
    candidates = {*ADAPTER_FILES, *templates} - set(new_names)
    return list(remembered(folder, candidates))


def _require_only_downloads_replaced(folder: Path, staging: Path, names: list[str]) -> None:
    """Raise if a new file would change one that is not an unedited download of mlkit's."""
    existing = [name for name in names if os.path.lexists(folder / name)]
    not_downloaded = set(existing) - set(remembered(folder, existing))
    for name in sorted(not_downloaded):
        if not have_same_content(folder / name, staging / name):
            raise in_the_way(folder / name, "the download")


def _require_writable(destination: Destination, name: Path) -> None:
    """Raise if a link, a folder, or a file that may not be replaced is in the way of the file `name`."""
    target = destination.folder / name
    require_no_link_below(destination.folder, name)
    if not destination.is_cache:
        permitted(target, writing=True)
    is_taken = target.exists() or target.is_symlink()
    if target.is_dir() or (is_taken and not destination.overwrite):
        hint = f"Choose another {flag('--output')}, or pass {flag('--overwrite')}."
        raise BadInput("output_exists", f"{target} exists.", hint)
