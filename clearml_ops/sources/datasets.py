"""Finds and downloads ClearML Datasets, and uploads local data as one."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from clearml_ops.domain.entities import SUCCEEDED, Dataset
from clearml_ops.sources.interface import Query
from clearml_ops.sources.projects import output_destination
from clearml_ops.sources.sdk import through_sdk
from clearml_ops.sources.server import ServerSource
from clearml_ops.sources.server_values import padded_name
from clearml_ops.sources.transfer import missing_storage_package
from mlkit_core.errors import BadInput, Failed, NotFound
from mlkit_core.home import home_folder
from mlkit_core.locks import waiting_for
from mlkit_core.page import Window
from mlkit_core.progress import Progress
from mlkit_core.spelling import command


def find_dataset(source: ServerSource, reference: str) -> Dataset:
    """Return the finished dataset that an id, a unique prefix of one, or PROJECT/NAME refers to.

    A name means the newest finished version.
    """
    if re.fullmatch(r"[0-9a-f]{4,32}", reference):
        matches = _datasets_with_id_prefix(source, reference)
    else:
        matches = _newest_versions_named(source, reference)
    if not matches:
        hint = f"List the datasets with: {command('tasks datasets')}"
        raise NotFound("data_not_found", f"ClearML has no dataset {reference}.", hint)
    if len(matches) > 1:
        listed = ", ".join(f"{each.id} ({each.project}/{each.name})" for each in matches[:3])
        raise BadInput("ambiguous_id", f"{reference} could be {listed}.", "Give the whole id, or the project too.")
    (dataset,) = matches
    if dataset.status not in SUCCEEDED:
        message = f"The dataset {dataset.id} is {dataset.status}, so its files may still change."
        raise BadInput("dataset_unfinished", message, f"Finalize it with: clearml-data close --id {dataset.id}")
    return dataset


def _datasets_with_id_prefix(source: ServerSource, prefix: str) -> list[Dataset]:
    candidates = source.datasets(Query(text=prefix, archived="include"), Window())
    return [each for each in candidates if each.id.startswith(prefix)]


def _newest_versions_named(source: ServerSource, reference: str) -> list[Dataset]:
    """Return the newest version of [PROJECT/]NAME in each project. Unfinished ones count only if none is finished."""
    project, _, name = reference.strip("/").rpartition("/")
    newest_first = source.datasets(Query(name=name), Window())
    versions = [each for each in newest_first if each.name == name and project in ("", each.project)]
    finished = [each for each in versions if each.status in SUCCEEDED]
    newest_by_project = {each.project: each for each in reversed(finished or versions)}
    return list(newest_by_project.values())


def fetch_dataset(source: ServerSource, dataset_id: str, progress: Progress) -> Path:
    """Return a cached folder with the files of a dataset and of its parents.

    A finished dataset never changes, so it is downloaded only once.
    """
    folder = home_folder("fetched") / f"dataset-{dataset_id}"
    with waiting_for(str(folder), progress):
        if not folder.exists():
            find_dataset(source, dataset_id)  # This fails fast, where the SDK would wait for hours for a dead server.
            progress.note(f"Downloading the dataset {dataset_id}")
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            hint = (
                "Check this machine's access to the dataset's storage. If it was uploaded under another address of "
                "the file server, add that to sdk.storage.path_substitution in clearml.conf."
            )
            failure = Failed("download_failed", f"Cannot download the dataset {dataset_id}.", hint)
            through_sdk("download_dataset", failure, progress, dataset_id=dataset_id, target=str(partial))
            partial.rename(folder)
    return folder


def upload_dataset(
    source: ServerSource, path: Path, files: Sequence[str], digest: str, project: str, progress: Progress
) -> str:
    """Upload `files`, which are `path` or lie in it, as a dataset, and return its id.

    The dataset is tagged with `digest`. If the project's storage has one with that tag, nothing is uploaded.
    """
    tag = f"sha256:{digest}"
    # The oldest is the right one, because a child version inherits the tag but has other files.
    oldest_first = Query(tags=[tag], statuses=SUCCEEDED, archived="include", descending=False)
    destination = output_destination(source.client, project)
    for existing in source.datasets(oldest_first, Window()):
        if output_destination(source.client, existing.project or "") == destination:
            progress.note(f"{path.name} is already the dataset {existing.id}")
            return existing.id

    progress.note(f"Uploading {path.name} as a dataset")
    if hint := missing_storage_package(destination):
        raise Failed("upload_failed", f"Cannot upload {path} to {destination}, where the project's files go.", hint)
    hint = f"Check that this machine may write to {destination}, and try again."
    failure = Failed("upload_failed", f"Cannot upload {path} as a dataset.", hint)
    dataset_id = through_sdk(
        "upload_dataset",
        failure,
        progress,
        folder=str(path if path.is_dir() else path.parent),
        files=files,
        project=padded_name(project),
        name=padded_name(path.name),
        tag=tag,
        destination=destination,
    )
    return str(dataset_id)
