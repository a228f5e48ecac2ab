"""Copies between a file and what a URI names."""

import shutil
import zipfile
from collections.abc import Iterable, Mapping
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
from mlkit_core.errors import BadInput, Failed, Misconfigured, NotFound, Unavailable
from mlkit_core.progress import Progress
from mlkit_core.text import file_digest

BLOCK = 2**20


def store(client: Client, source: Path, uri: str) -> None:
    parts = urlsplit(uri := _substituted(uri, client.settings.substitutions))
    if parts.scheme in ("http", "https"):
        client.upload(source, uri)
    elif parts.scheme in ("file", ""):
        try:
            (target := Path(url2pathname(parts.path))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        except OSError as error:
            raise Failed(
                "upload_failed", f"Cannot write {uri}: {error.strerror}.", "Check the output destination."
            ) from error
    else:
        _through_sdk("upload", uri, Progress(), source=str(source))


def fetch_checked(source: Source, artifact: Artifact, target: Path, progress: Progress) -> None:
    fetch(source, artifact.uri or "", target, progress)
    if artifact.sha256 and file_digest(target) != artifact.sha256.lower():
        message = f"{artifact.key} does not match its stored hash, and was not kept."
        raise Unavailable("hash_mismatch", message, "Try again. If that fails too, the stored file has changed.")


def fetch(source: Source, uri: str, target: Path, progress: Progress) -> None:
    uri = _substituted(uri, source.client.settings.substitutions) if isinstance(source, ServerSource) else uri
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https") and isinstance(source, ServerSource):
        _over_http(source, uri, target, progress)
    elif parts.scheme in ("s3", "gs", "azure"):
        _through_sdk("download", uri, progress, target=str(target))
    elif parts.scheme in ("file", ""):
        path = permitted(url2pathname(parts.path))
        if not path.is_file():
            message = f"{uri} is not a file on this machine."
            raise NotFound("file_not_found", message, "It was never uploaded; get it from the machine that made it.")
        shutil.copyfile(path, target)
    else:
        raise BadInput("unknown_scheme", f"Cannot download from {parts.scheme}: addresses.", "Fetch it by hand.")


def _over_http(source: ServerSource, url: str, target: Path, progress: Progress) -> None:
    host = urlsplit(url).hostname
    try:
        with source.client.fetch(url) as response, target.open("wb") as file:
            if response.status_code in (401, 403):
                hint = "If it is ClearML's file server, set CLEARML_FILES_HOST to it: no other host is sent the token."
                raise Misconfigured("bad_credentials", f"{host} refuses the download.", hint)
            if response.status_code == 404:
                raise NotFound("file_not_found", f"{host} no longer has {target.name}.", "Check the file server.")
            response.raise_for_status()
            total = int(response.headers.get("Content-Length") or 0)
            for block in response.iter_content(BLOCK):
                file.write(block)
                if total > BLOCK:
                    progress.advance(min(response.raw.tell(), total) // BLOCK, total // BLOCK, unit="MiB")
    except requests.RequestException as error:
        message = f"The download from {host} failed ({type(error).__name__})."
        raise Unavailable("download_failed", message, "Try again.") from error


def _through_sdk(action: str, uri: str, progress: Progress, **arguments: str) -> None:
    extra = urlsplit(uri).scheme
    hint = f"Check the storage credentials in clearml.conf, and that this is installed: pip install 'clearml[{extra}]'"
    through_sdk(
        action,
        Failed(f"{action}_failed", f"ClearML's SDK could not {action} {uri}.", hint),
        progress,
        uri=uri,
        **arguments,
    )


def _substituted(uri: str, rules: Iterable[Mapping[str, Any]]) -> str:
    """Where this machine finds what was registered under another prefix."""
    for rule in rules:
        if (
            (prefix := rule.get("registered_prefix"))
            and rule.get("local_prefix") is not None
            and uri.startswith(prefix)
        ):
            uri = str(rule["local_prefix"]) + uri.removeprefix(prefix)
            if rule.get("replace_windows_sep"):
                return uri.replace("\\", "/")
            return uri.replace("/", "\\") if rule.get("replace_linux_sep") else uri
    return uri


def unpack(archive: Path, alone: bool) -> list[Path]:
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
