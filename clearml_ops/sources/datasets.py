"""ClearML Datasets: finding one, reading its files, and uploading local data."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from clearml_ops.domain.entities import SUCCEEDED, Dataset
from clearml_ops.sources.interface import Query
from clearml_ops.sources.sdk import through_sdk
from clearml_ops.sources.server import ServerSource
from clearml_ops.sources.server_values import long_enough
from mlkit_core.errors import BadInput, Failed, NotFound
from mlkit_core.home import home_folder
from mlkit_core.locks import waiting_for
from mlkit_core.page import Window
from mlkit_core.progress import Progress


def find_dataset(source: ServerSource, reference: str) -> Dataset:
    """By its id or a unique start of it, or as PROJECT/NAME, which means the newest finished version."""
    project, _, name = reference.strip("/").rpartition("/")
    if re.fullmatch(r"[0-9a-f]{4,32}", reference):
        found = [
            each
            for each in source.datasets(Query(text=reference, archived="include"), Window())
            if each.id.startswith(reference)
        ]
    else:
        named = [each for each in source.datasets(Query(name=name), Window()) if each.name == name]
        named = [each for each in named if project in ("", each.project)]
        finished = [each for each in named if each.status in SUCCEEDED]
        found = list({each.project: each for each in reversed(finished or named)}.values())
    if not found:
        raise NotFound("data_not_found", f"ClearML has no dataset {reference}.", "See: mlkit tasks datasets")
    if len(found) > 1:
        listed = ", ".join(f"{each.id} ({each.project}/{each.name})" for each in found[:3])
        raise BadInput("ambiguous_id", f"{reference} could be {listed}.", "Give the whole id, or the project too.")
    if found[0].status not in SUCCEEDED:
        message = f"The dataset {found[0].id} is {found[0].status}, so its files may still change."
        raise BadInput("dataset_unfinished", message, f"Finalize it with: clearml-data close --id {found[0].id}")
    return found[0]


def fetch_dataset(source: ServerSource, dataset_id: str, progress: Progress) -> Path:
    """A folder with its files and its parents'. A finished dataset never changes, so it is downloaded once."""
    folder = home_folder("fetched") / f"dataset-{dataset_id}"
    with waiting_for(str(folder), progress):
        if not folder.exists():
            find_dataset(source, dataset_id)  # the SDK would wait for hours for a server that is down
            progress.note(f"Downloading the dataset {dataset_id}")
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            failure = Failed("download_failed", f"Cannot download the dataset {dataset_id}.", "Check the file server.")
            through_sdk("download_dataset", failure, progress, dataset_id=dataset_id, target=str(partial))
            partial.rename(folder)
    return folder


def upload_dataset(
    source: ServerSource, path: Path, files: Sequence[str], digest: str, project: str, progress: Progress
) -> str:
    """The id of a dataset with these files of `path`. One that has the same content is used again."""
    tag = f"sha256:{digest}"
    # The oldest, because a child version inherits the tag and has other files.
    if same := source.datasets(
        Query(tags=[tag], statuses=SUCCEEDED, archived="include", descending=False), Window(0, 1)
    ):
        progress.note(f"{path.name} is already the dataset {same[0].id}")
        return same[0].id
    progress.note(f"Uploading {path.name} as a dataset")
    failure = Failed("upload_failed", f"Cannot upload {path} as a dataset.", "Check the file server, and try again.")
    folder, destination = str(path if path.is_dir() else path.parent), source.client.settings.default_output
    arguments = {
        "project": long_enough(project),
        "name": long_enough(path.name),
        "tag": tag,
        "destination": destination,
    }
    return str(through_sdk("upload_dataset", failure, progress, folder=folder, files=files, **arguments))
