"""What is left to ClearML's SDK: cloud storage and Datasets. In a child process, because it patches its importer's."""

import os
from pathlib import Path
from typing import Any

from mlkit_core.errors import Failed, MlkitError
from mlkit_core.process import Channel, Child
from mlkit_core.progress import Progress


def through_sdk(action: str, failure: Failed, progress: Progress, **arguments: Any) -> Any:
    """Run one of this module's functions. `failure` gains the cause if it fails."""
    outside_any_job = {"CLEARML_TASK_ID": "", "CLEARML_PROC_MASTER_ID": ""}
    with Child(__name__, [action, arguments], log=Path(os.devnull), environment=outside_any_job) as child:
        try:
            if result := child.result(progress):
                return result
        except MlkitError as error:
            progress.check_stop()
            raise Failed(
                failure.code, f"{failure.message.rstrip('.')}: {error.message.rstrip('.')}.", failure.hint
            ) from error
    raise failure


def load_sdk() -> Any:
    import clearml
    from clearml.utilities.check_updates import CheckPackageUpdates

    # The SDK's own switch only hides the answer; this stops the request.
    CheckPackageUpdates._package_version_checked = True
    return clearml


def download(uri: str, target: str) -> bool:
    from clearml.storage.helper import StorageHelper

    return bool(StorageHelper.get(uri).download_to_file(uri, target))


def upload(source: str, uri: str) -> str:
    return str(load_sdk().StorageManager.upload_file(source, uri, retries=1) or "")


def download_dataset(dataset_id: str, target: str) -> bool:
    dataset = load_sdk().Dataset.get(dataset_id=dataset_id)
    dataset.get_mutable_local_copy(target, overwrite=True)
    if wrong := dataset.verify_dataset_hash(local_copy_path=target):
        raise Failed("hash_mismatch", f"{wrong[0]} does not match its stored hash", "Try again.")
    return True


def upload_dataset(project: str, name: str, tag: str, folder: str, files: list[str], destination: str | None) -> str:
    dataset = load_sdk().Dataset.create(
        dataset_name=name, dataset_project=project, dataset_tags=[tag], output_uri=destination
    )
    for file in files:
        dataset.add_files(file, local_base_folder=folder)
    dataset.upload(show_progress=False)
    dataset.finalize(raise_on_error=True)
    return str(dataset.id)


def main(call: tuple[str, dict[str, Any]], channel: Channel) -> Any:
    actions: list[Any] = [download, upload, download_dataset, upload_dataset]
    return next(each for each in actions if each.__name__ == call[0])(**call[1])
