"""Does the work for which mlkit needs ClearML's SDK: cloud storage and Datasets.

The SDK patches any process that imports it, so it runs in a child process. The parent calls `through_sdk`, and all the
other functions here run in the child.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clearml_ops.server.settings import ServerSettings, find_settings
from mlkit_core.errors import Failed, MlkitError
from mlkit_core.process import Channel, Child
from mlkit_core.progress import Progress


def through_sdk(action: str, failure: Failed, progress: Progress, **arguments: Any) -> Any:
    """Run the function of this module that `action` names in a child process, and return its result.

    If it raises or returns nothing, `failure` is raised, with the cause added to its message where one is known.
    """
    outside_any_job = {"CLEARML_TASK_ID": "", "CLEARML_PROC_MASTER_ID": ""}
    with Child(__name__, [action, arguments], log=Path(os.devnull), environment=outside_any_job) as child:
        try:
            if result := child.result(progress):
                return result
        except MlkitError as error:
            progress.check_stop()
            message = f"{failure.message.rstrip('.')}: {error.message.rstrip('.')}."
            raise Failed(failure.code, message, failure.hint) from error
    raise failure


def load_sdk() -> Any:
    """Import the SDK, turn its update check off, and return its module."""
    import clearml

    _disable_update_check()
    return clearml


def _disable_update_check() -> None:
    """Keep the SDK from asking for its newest version. The flag is private: the public one only hides the answer."""
    from clearml.utilities.check_updates import CheckPackageUpdates

    CheckPackageUpdates._package_version_checked = True


def _follow_settings(settings: ServerSettings) -> None:
    """Give the SDK the CA bundle and the path substitutions that mlkit's own client uses."""
    if settings.verify is not True:
        # The SDK's storage code ignores verify_certificate, and requests prefers its own variables to both.
        os.environ["CLEARML_API_HOST_VERIFY_CERT"] = str(settings.verify)
        os.environ.pop("CURL_CA_BUNDLE", None)
        if general_bundle := os.environ.pop("REQUESTS_CA_BUNDLE", None):
            os.environ.setdefault("AWS_CA_BUNDLE", general_bundle)
    if settings.own_files != settings.files:
        from clearml.storage.helper import StorageHelper

        StorageHelper.add_path_substitution(f"{settings.files}/", f"{settings.own_files}/")


def _storage_for(uri: str) -> Any:
    """Return the SDK's helper for an address. The SDK gives None if it lacks the library or the credentials."""
    from clearml.storage.helper import StorageHelper

    if helper := StorageHelper.get(uri):
        return helper
    raise Failed("no_storage", "it cannot open that storage", "Check them.")


def download(uri: str, target: str) -> bool:
    """Download a file from cloud storage, and return whether that worked."""
    _storage_for(uri)
    # The cache must not answer, because a job's checkpoints reuse their names.
    cached = load_sdk().StorageManager.get_local_copy(uri, extract_archive=False, force_download=True)
    return bool(cached and shutil.move(cached, target))


def upload(source: str, uri: str) -> str:
    """Upload a file to cloud storage. Return its address, or an empty string if that failed."""
    _storage_for(uri)
    return str(load_sdk().StorageManager.upload_file(source, uri, retries=1) or "")


def delete(uris: list[str]) -> bool:
    """Delete files from cloud storage. One that is missing is ignored."""
    for uri in uris:
        _storage_for(uri).delete(uri, silent=True)
    return True


def download_dataset(dataset_id: str, target: str) -> bool:
    """Copy a dataset's files into the folder `target`, and check them against their stored hashes."""
    dataset = load_sdk().Dataset.get(dataset_id=dataset_id)
    dataset.get_mutable_local_copy(target, overwrite=True)
    if mismatched := dataset.verify_dataset_hash(local_copy_path=target):
        raise Failed("hash_mismatch", f"{mismatched[0]} does not match its stored hash", "Try again.")
    return True


def upload_dataset(project: str, name: str, tag: str, folder: str, files: list[str], destination: str) -> str:
    """Create a finalized dataset from `files`, which lie in `folder`, and return its id."""
    dataset = load_sdk().Dataset.create(
        dataset_name=name, dataset_project=project, dataset_tags=[tag], output_uri=destination
    )
    # Each call of add_files uploads the dataset's whole state, so thousands of images are added as one folder of links.
    with tempfile.TemporaryDirectory() as links:
        for file in files:
            link = Path(links, Path(file).relative_to(folder))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        dataset.add_files(links)
        dataset.upload(show_progress=False)
        dataset.finalize(raise_on_error=True)
    return str(dataset.id)


def main(call: tuple[str, dict[str, Any]], channel: Channel) -> Any:
    """Run the action that `through_sdk` asked for. This is the child process's entry point."""
    actions: dict[str, Callable[..., Any]] = {
        "download": download,
        "upload": upload,
        "delete": delete,
        "download_dataset": download_dataset,
        "upload_dataset": upload_dataset,
    }
    action, arguments = call
    if settings := find_settings():
        _follow_settings(settings)
    return actions[action](**arguments)
