"""Downloading artifacts and models: all of the files or none, and only inside the target folder."""

import hashlib
import re
import shutil
import zipfile
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from clearml_ops.commands.lookup import find_task, near_names, suggestion
from clearml_ops.commands.models import find_models
from clearml_ops.commands.requests import DownloadArtifactRequest, DownloadModelRequest
from clearml_ops.commands.results import Download, DownloadedFile
from clearml_ops.domain.entities import Artifact, Model
from clearml_ops.sources.interface import Source
from clearml_ops.sources.transfer import fetch
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, Failed, NotFound, Unavailable
from mlkit_core.files import sole_writer, staged
from mlkit_core.idempotency import idempotent
from mlkit_core.progress import Progress


class Destination(NamedTuple):
    folder: Path
    extract: bool
    overwrite: bool

    @classmethod
    def of(cls, request: DownloadArtifactRequest | DownloadModelRequest) -> "Destination":
        folder = permitted(request.output, writing=True).resolve()
        if folder.exists() and not folder.is_dir():
            raise BadInput("bad_path", f"{request.output} is not a folder.", "Choose another --output.")
        return cls(folder, request.extract, request.overwrite)


@idempotent(Download)
def download_artifact(request: DownloadArtifactRequest, progress: Progress) -> Download:
    source, task = find_task(request.source, request.task_id)
    chosen = [each for each in task.artifacts if each.uri and request.artifact in (None, each.key)]
    if not chosen:
        near = near_names(request.artifact or "", [each.key for each in task.artifacts])
        hint = suggestion(near, otherwise=f"See: mlkit tasks artifacts {task.details.id}")
        raise NotFound("artifact_not_found", f"The task has no artifact {request.artifact or 'to download'}.", hint)
    return _download(source, chosen, Destination.of(request), progress)


@idempotent(Download)
def download_model(request: DownloadModelRequest, progress: Progress) -> Download:
    source, found = find_models(request)
    return save_model(source, found.model or next(reversed(found.output), None), Destination.of(request), progress)


def save_model(source: Source, model: Model | None, destination: Destination, progress: Progress) -> Download:
    if not (files := source.model_files(model) if model else []):
        raise NotFound("model_not_found", "There are no weights under that id.", "See: mlkit models list")
    return _download(source, files, destination, progress)


def _download(source: Source, artifacts: list[Artifact], destination: Destination, progress: Progress) -> Download:
    folder, extract, overwrite = destination
    names = [_file_name(artifact) for artifact in artifacts]
    uses, verified = Counter(names), {}
    with sole_writer(folder), staged(folder) as staging:
        for number, (artifact, name) in enumerate(zip(artifacts, names, strict=True), start=1):
            # Artifacts whose files share a name each get a folder.
            path = staging / name if uses[name] == 1 else staging / f"{number}-{_safe(artifact.key)}" / name
            unpacks = extract and path.suffix == ".zip"
            if not unpacks:
                _require_free(folder, path.relative_to(staging), overwrite)
            path.parent.mkdir(exist_ok=True)
            progress.note(f"Downloading {artifact.key}")
            fetch(source, artifact.uri or "", path, progress)
            _verify(artifact, path)
            for file in _unpack(path, alone=len(artifacts) == 1) if unpacks else [path]:
                _require_free(folder, file.relative_to(staging), overwrite)
                verified[folder / file.relative_to(staging)] = bool(artifact.sha256)
    files = [
        DownloadedFile(path=str(path), size_bytes=path.stat().st_size, verified=ok) for path, ok in verified.items()
    ]
    return Download(source=source.name, files=files)


def _file_name(artifact: Artifact) -> str:
    return _safe(unquote(PurePosixPath(urlsplit(artifact.uri or "").path).name) or artifact.key)


def _safe(name: str) -> str:
    """A server's text as one plain file name."""
    return re.sub(r"^\.|[\x00-\x1f\x7f/\\:]", "_", name) or "_"


def _require_free(folder: Path, name: Path, overwrite: bool) -> None:
    target = folder / name
    if not target.parent.resolve().is_relative_to(folder):
        raise BadInput("bad_path", f"{target} leads out of {folder} through a link.", "Choose another --output.")
    if target.is_dir() or (not overwrite and (target.exists() or target.is_symlink())):
        raise BadInput("output_exists", f"{target} exists.", "Choose another --output, or pass --overwrite.")


def _verify(artifact: Artifact, path: Path) -> None:
    if artifact.sha256:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != artifact.sha256.lower():
                message = f"{artifact.key} does not match its stored hash, and was not kept."
                raise Unavailable(
                    "hash_mismatch", message, "Try again. If that fails too, the stored file has changed."
                )


def _unpack(archive: Path, alone: bool) -> list[Path]:
    """Replace the archive by its files. zipfile keeps them inside the folder, and makes no links."""
    folder = archive.parent if alone else archive.with_suffix("")
    packed = archive.rename(archive.with_name(".mlkit-archive"))
    try:
        with zipfile.ZipFile(packed) as files:
            if sum(member.file_size for member in files.infolist()) > shutil.disk_usage(packed).free:
                raise Failed("disk_full", f"There is no room to unpack {archive.name}.", "Free some space.")
            return [Path(files.extract(member, folder)) for member in files.infolist() if not member.is_dir()]
    except zipfile.BadZipFile as error:
        raise BadInput("bad_archive", f"{archive.name} is not a whole zip file.", "Leave out --extract.") from error
    finally:
        packed.unlink()
