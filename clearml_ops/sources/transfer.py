"""Copies files to and from an address, and deletes them: on a file server, in cloud storage or on a mounted disk."""

import importlib.util
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests

from clearml_ops.domain.entities import Artifact
from clearml_ops.server.client import Client
from clearml_ops.sources.interface import Source
from clearml_ops.sources.sdk import through_sdk
from clearml_ops.sources.server import ServerSource
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, Failed, Misconfigured, MlkitError, NotFound, Unavailable
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.text import file_digest

MIB = 2**20
STORAGE_PACKAGES = {"s3": "boto3", "gs": "google-cloud-storage", "azure": "azure-storage-blob"}
"""The SDK needs this package for each scheme of cloud storage."""
_STORAGE_MODULES = {"s3": "boto3", "gs": "google.cloud.storage", "azure": "azure.storage.blob"}


def upload_file(client: Client, path: Path, uri: str) -> None:
    """Copy a local file to `uri`, in the way that the address's scheme calls for."""
    uri = _apply_substitutions(uri, client.settings.substitutions)
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https"):
        client.upload(path, uri)
    elif parts.scheme in ("file", ""):
        target = Path(url2pathname(parts.path))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        except OSError as error:
            message = f"Cannot write {uri}: {error.strerror}."
            raise Failed("upload_failed", message, "Check the output destination.") from error
    else:
        _transfer_with_sdk("upload", uri, Progress(), source=str(path))


def delete_files(client: Client, uris: Sequence[str]) -> None:
    """Try to delete files that mlkit has uploaded to one place. A failure is ignored, since it only wastes space."""
    uris = [_apply_substitutions(uri, client.settings.substitutions) for uri in uris]
    scheme = urlsplit(uris[0]).scheme
    with suppress(MlkitError, OSError):
        if scheme in STORAGE_PACKAGES:
            failure = Failed("delete_failed", "ClearML's SDK could not delete a file.", "Check the storage.")
            through_sdk("delete", failure, Progress(), uris=uris)
            return
        for uri in uris:
            if scheme in ("http", "https"):
                client.delete(uri)
            else:
                Path(url2pathname(urlsplit(uri).path)).unlink(missing_ok=True)


def missing_storage_package(uri: str) -> str | None:
    """Return a hint to install the library that the SDK needs for an address in cloud storage, if that is missing."""
    scheme = urlsplit(uri).scheme
    with suppress(ModuleNotFoundError):  # A dotted name raises if its parent is missing.
        if scheme not in _STORAGE_MODULES or importlib.util.find_spec(_STORAGE_MODULES[scheme]):
            return None
    return f"It needs {STORAGE_PACKAGES[scheme]}. Run: pip install 'clearml[{scheme}]'"


def fetch_checked(source: Source, artifact: Artifact, target: Path, progress: Progress) -> None:
    """Download an artifact to `target`, and raise if it does not match its stored hash."""
    _fetch(source, artifact.uri or "", target, progress)
    if artifact.sha256 and file_digest(target) != artifact.sha256.lower():
        message = f"{artifact.key} does not match its stored hash, and was not kept."
        raise Unavailable("hash_mismatch", message, "Try again. If that fails too, the stored file has changed.")


def unpack(archive: Path, own_folder: bool) -> list[Path]:
    """Replace a zip archive by its files, and return their paths.

    They go beside the archive or, with `own_folder`, into a folder that is named after it. zipfile keeps them inside
    that folder, and makes no links.
    """
    folder = archive.with_suffix("") if own_folder else archive.parent
    # The archive is moved aside, because one of its files may have the same name.
    moved_archive = archive.rename(archive.with_name(".mlkit-archive"))
    try:
        with zipfile.ZipFile(moved_archive) as zipped:
            members = zipped.infolist()
            if sum(member.file_size for member in members) > shutil.disk_usage(moved_archive).free:
                raise Failed("disk_full", f"There is no room to unpack {archive.name}.", "Free some space.")
            return [Path(zipped.extract(member, folder)) for member in members if not member.is_dir()]
    except zipfile.BadZipFile as error:
        message = f"{archive.name} is not a whole zip file."
        raise BadInput("bad_archive", message, f"Leave out {flag('--extract')}.") from error
    finally:
        moved_archive.unlink()


def _fetch(source: Source, uri: str, target: Path, progress: Progress) -> None:
    if isinstance(source, ServerSource):
        uri = _apply_substitutions(uri, source.client.settings.substitutions)
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https") and isinstance(source, ServerSource):
        _fetch_over_http(source.client, uri, target, progress)
    elif parts.scheme in STORAGE_PACKAGES:
        _transfer_with_sdk("download", uri, progress, target=str(target))
    elif parts.scheme in ("file", ""):
        path = permitted(url2pathname(parts.path))
        if not path.is_file():
            message = f"{uri} is not a file on this machine."
            raise NotFound("file_not_found", message, "It was never uploaded; get it from the machine that made it.")
        shutil.copyfile(path, target)
    else:
        raise BadInput("unknown_scheme", f"Cannot download from {parts.scheme}: addresses.", "Fetch it by hand.")


def _fetch_over_http(client: Client, url: str, target: Path, progress: Progress) -> None:
    host = urlsplit(url).hostname
    try:
        with client.fetch(url) as response, target.open("wb") as file:
            if response.status_code in (401, 403):
                hint = "If it is ClearML's file server, set CLEARML_FILES_HOST to it: no other host is sent the token."
                raise Misconfigured("bad_credentials", f"{host} refuses the download.", hint)
            if response.status_code == 404:
                raise NotFound("file_not_found", f"{host} no longer has {target.name}.", "Check the file server.")
            response.raise_for_status()
            total_bytes = int(response.headers.get("Content-Length") or 0)
            for block in response.iter_content(MIB):
                file.write(block)
                if total_bytes > MIB:
                    # Content-Length counts the bytes on the wire, which may be compressed, and so does `raw`.
                    received_bytes = min(response.raw.tell(), total_bytes)
                    progress.advance(received_bytes // MIB, total_bytes // MIB, unit="MiB")
    except requests.RequestException as error:
        message = f"The download from {host} failed ({type(error).__name__})."
        raise Unavailable("download_failed", message, "Try again.") from error


def _transfer_with_sdk(action: str, uri: str, progress: Progress, **arguments: str) -> None:
    """Have ClearML's SDK "upload" to or "download" from cloud storage."""
    hint = missing_storage_package(uri) or "Check the address, and the storage's credentials in clearml.conf."
    failure = Failed(f"{action}_failed", f"ClearML's SDK could not {action} {uri}.", hint)
    through_sdk(action, failure, progress, uri=uri, **arguments)


def _apply_substitutions(uri: str, rules: Iterable[Mapping[str, Any]]) -> str:
    """Return the address at which this machine finds a file, by the first path substitution rule that matches."""
    for rule in rules:
        registered_prefix = rule.get("registered_prefix")
        local_prefix = rule.get("local_prefix")
        if not registered_prefix or local_prefix is None or not uri.startswith(registered_prefix):
            continue
        local_uri = str(local_prefix) + uri.removeprefix(registered_prefix)
        if rule.get("replace_windows_sep"):
            return local_uri.replace("\\", "/")
        if rule.get("replace_linux_sep"):
            return local_uri.replace("/", "\\")
        return local_uri
    return uri
