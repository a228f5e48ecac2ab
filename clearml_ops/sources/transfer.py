"""Copies what a URI names to a file."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests

from clearml_ops.sources.interface import Source
from clearml_ops.sources.server import ServerSource
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, Failed, Misconfigured, MlkitError, NotFound, Unavailable
from mlkit_core.process import Child
from mlkit_core.progress import Progress

BLOCK = 2**20


def fetch(source: Source, uri: str, target: Path, progress: Progress) -> None:
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https") and isinstance(source, ServerSource):
        _over_http(source, uri, target, progress)
    elif parts.scheme in ("s3", "gs", "azure"):
        _through_sdk(uri, target, progress)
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


def _through_sdk(uri: str, target: Path, progress: Progress) -> None:
    with Child(f"{__package__}.cloud_storage", {"uri": uri, "target": str(target)}, log=Path(os.devnull)) as child:
        try:
            downloaded = child.result(progress)
        except MlkitError:
            progress.check_stop()
            downloaded = False
    if not downloaded or not target.is_file():
        extra = urlsplit(uri).scheme
        hint = (
            f"Check the storage credentials in clearml.conf, and that this is installed: pip install 'clearml[{extra}]'"
        )
        raise Failed("download_failed", f"ClearML's SDK could not download {uri}.", hint)
