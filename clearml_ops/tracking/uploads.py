"""Uploads a run's adapter as a ClearML model, and a job's checkpoints as artifacts."""

import shutil
import tempfile
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clearml_ops.domain.entities import CHECKPOINT, PARENT_FACT
from clearml_ops.server.client import Client
from clearml_ops.sources.local import model_metadata
from clearml_ops.sources.local_query import FRAMEWORK
from clearml_ops.sources.server_documents import Document, nested_get
from clearml_ops.sources.server_values import padded_name
from clearml_ops.sources.transfer import delete_files, upload_file
from clearml_ops.tracking.lineage import parent_model_id
from clearml_ops.tracking.task_lists import remove_artifact, set_artifact, set_model
from mlkit_core.errors import MlkitError
from mlkit_core.outputs.checkpoint_adapters import checkpoint_adapters
from mlkit_core.store.runs import Run
from mlkit_core.text import file_digest

TASK_FIELDS = ["name", "project.id", "project.default_output_destination", "output.destination", "execution.artifacts"]
"""A task that is passed to the functions here must have been read with these fields."""


class _UploadedZip(NamedTuple):
    uri: str
    sha256: str
    size_bytes: int


def send_adapter(client: Client, task: Document, run: Run, files: Sequence[Path]) -> str:
    """Upload an adapter's files, register them as the task's output model, and return the model's id.

    The weights go first, so that a failed upload leaves no model. A model from an earlier try is used again.
    """
    # The digest is in the name because a published model outlives a Reset, and its file must not be replaced.
    uploaded = _upload_zip(client, task, "{digest}/adapter.zip", Path(run.output), files)
    earlier = client.call("models.get_all_ex", task=[task["id"]], only_fields=["uri"])["models"]
    model_id = next((model["id"] for model in earlier if model.get("uri") == uploaded.uri), None)
    if not model_id:
        model_id = _create_model(client, task, run, uploaded)
    set_model(client, task["id"], "output", "adapter", model_id)
    return str(model_id)


def send_checkpoint(client: Client, task: Document, output: Path, files: Sequence[Path]) -> None:
    """Upload a checkpoint's files, which lie in the folder `output`, as the task's artifact.

    Uploads alternate between two names, so that one which is cut off leaves the last checkpoint whole.
    """
    name = "checkpoint-b.zip" if _checkpoint_uri(task).endswith("-a.zip") else "checkpoint-a.zip"
    _send_artifact(client, task, CHECKPOINT, _upload_zip(client, task, name, output, files))


def send_kept_checkpoints(client: Client, task: Document, run: Run) -> None:
    """Upload each checkpoint that a finished job has kept, as an artifact with its folder's name."""
    for adapter in checkpoint_adapters(Path(run.output), run.id):
        folder = adapter.folder
        uploaded = _upload_zip(client, task, f"{folder.name}.zip", folder, adapter.files())
        _send_artifact(client, task, folder.name, uploaded)


def drop_checkpoint(client: Client, task: Document) -> None:
    """Remove the task's checkpoint artifact, if it has one, and delete both of its files."""
    uri = _checkpoint_uri(task)
    if not uri:
        return
    remove_artifact(client, task["id"], CHECKPOINT)
    stem = uri.rpartition("-")[0]
    delete_files(client, [f"{stem}-a.zip", f"{stem}-b.zip"])


def require_can_upload(client: Client, task_id: str) -> None:
    """Upload and delete a small file where the task's adapter will go, and raise if the upload fails."""
    (task,) = client.call("tasks.get_all_ex", id=[task_id], only_fields=TASK_FIELDS)["tasks"]
    uri = f"{_output_folder(client, task)}/upload-check.txt"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "upload-check.txt")
        path.write_text("mlkit checks that it can upload here.\n", encoding="utf-8")
        try:
            upload_file(client, path, uri)
        except MlkitError as error:
            error.message = f"The job did not train, because it could not upload its adapter. {error.message}"
            raise
    delete_files(client, [uri])


def _send_artifact(client: Client, task: Document, key: str, uploaded: _UploadedZip) -> None:
    artifact = {
        "key": key,
        "type": "archive",
        "mode": "output",
        "uri": uploaded.uri,
        "timestamp": int(time.time()),
        "hash": uploaded.sha256,
        "content_size": uploaded.size_bytes,
    }
    set_artifact(client, task["id"], artifact)


def _create_model(client: Client, task: Document, run: Run, uploaded: _UploadedZip) -> str:
    values = model_metadata(run) | {"sha256": uploaded.sha256}
    metadata = {key: {"key": key, "value": str(value), "type": type(value).__name__} for key, value in values.items()}
    fields = {
        "name": padded_name(task.get("name") or run.name),
        "uri": uploaded.uri,
        "task": task["id"],
        "framework": FRAMEWORK,
        "tags": run.tags,
        "labels": {},
        "ready": False,  # The server would otherwise publish the model at once.
        "design": {"design": Path(run.output, "adapter_config.json").read_text(encoding="utf-8")},
        "metadata": metadata,
    }
    if project_id := nested_get(task, "project.id"):
        fields["project"] = project_id
    if PARENT_FACT in run.facts and (parent_id := parent_model_id(client, task["id"])):
        fields["parent"] = parent_id
    return str(client.call_once("models.create", **fields)["id"])


def _checkpoint_uri(task: Document) -> str:
    """Return the address of the task's checkpoint, or an empty string if it has none."""
    for artifact in nested_get(task, "execution.artifacts") or ():
        if artifact["key"] == CHECKPOINT:
            return str(artifact.get("uri") or "")
    return ""


def _upload_zip(client: Client, task: Document, name: str, root: Path, files: Sequence[Path]) -> _UploadedZip:
    """Zip `files`, which lie in `root`, and upload them to the task's folder. `{digest}` in `name` is filled in."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, Path(name).name)
        _write_zip(archive, root, files)
        digest = file_digest(archive)
        uri = f"{_output_folder(client, task)}/{name.format(digest=digest[:16])}"
        upload_file(client, archive, uri)
        return _UploadedZip(uri, digest, archive.stat().st_size)


def _output_folder(client: Client, task: Document) -> str:
    """Return the address under which the task's files go, in the first destination that is set."""
    destination = (
        nested_get(task, "output.destination")
        or nested_get(task, "project.default_output_destination")
        or client.settings.default_output
        or client.settings.files
    )
    return f"{destination.rstrip('/')}/mlkit/{task['id']}"


def _write_zip(archive: Path, root: Path, files: Sequence[Path]) -> None:
    """Write those of `files` that exist into a zip, whose hash depends only on their names and contents."""
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in files:
            undated_member = zipfile.ZipInfo(str(path.relative_to(root)))
            # Each file is read through one handle, so that it stays whole if the trainer replaces it meanwhile.
            with (
                suppress(FileNotFoundError),
                path.open("rb") as source,
                zipped.open(undated_member, "w", force_zip64=True) as target,
            ):
                shutil.copyfileobj(source, target)
