"""What lets an agent run a task: a script, the packages that it needs, and this very mlkit, which is on no index."""

import hashlib
import importlib.util
import io
import sys
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import requests
from packaging.requirements import Requirement

from clearml_ops.server.client import Client
from clearml_ops.sources.transfer import store

ENTRY_POINT = "mlkit_job.py"
_PACKAGES = ("mlkit_cli", "session_ops", "lora_ops", "clearml_ops", "mlkit_core")
_SCRIPT = '''"""Runs `mlkit optimize train` with this task's Args, on the mlkit that created the task."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile

URL = "{url}"
SHA256 = "{sha256}"

with tempfile.TemporaryDirectory() as folder:
    archive = os.path.join(folder, "mlkit.zip")
    # In another process, because ClearML's SDK patches the one that imports it.
    fetch = (
        "import clearml, shutil, sys; "
        "shutil.copy(clearml.StorageManager.get_local_copy(sys.argv[1], extract_archive=False), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", fetch, URL, archive], check=True)
    with open(archive, "rb") as file:
        if hashlib.sha256(file.read()).hexdigest() != SHA256:
            sys.exit(URL + " is not the mlkit that created this task.")
    shutil.unpack_archive(archive, folder)
    sys.path.insert(0, folder)
    from mlkit_cli.main import run

    code = run(["optimize", "train"])
sys.exit({{0: 0, 130: 2}}.get(code, 1))  # to an agent, 2 means stopped
'''


def job_script(client: Client) -> dict[str, Any]:
    """A task's `script`. It names no repository, which the agent would clone."""
    return {
        "repository": "",
        "entry_point": ENTRY_POINT,
        "working_dir": ".",
        "binary": "python{}.{}".format(*sys.version_info),
        "diff": _SCRIPT.format(url=_package_url(client), sha256=hashlib.sha256(_package()).hexdigest()),
        "requirements": {"pip": "\n".join(_requirements()) + "\n"},
    }


def upload_package(client: Client) -> None:
    """Once for each version of the code."""
    url = _package_url(client)
    with suppress(requests.RequestException):
        if url.startswith("http") and client.fetch(url).content == _package():
            return
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "mlkit.zip")).write_bytes(_package())
        store(client, path, url)


def _package_url(client: Client) -> str:
    return f"{client.settings.files}/mlkit/packages/mlkit-{hashlib.sha256(_package()).hexdigest()[:16]}.zip"


@cache
def _package() -> bytes:
    """The same bytes for the same code. Where its native kernels do not load, a worker trains without, and says so."""
    distribution, content = metadata.distribution("mlkit-cli"), io.BytesIO()
    files = {f"mlkit_cli-{distribution.version}.dist-info/METADATA": _description(distribution).encode()}
    for name in _PACKAGES:
        spec: Any = importlib.util.find_spec(name)
        folder = Path(spec.origin).parent
        for path in (each for each in folder.rglob("*") if each.suffix in (".py", ".so")):
            files[f"{name}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _description(distribution: metadata.Distribution) -> str:
    lines = ["Metadata-Version: 2.1", "Name: mlkit-cli", f"Version: {distribution.version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in distribution.requires or ())]) + "\n"


def _requirements() -> list[str]:
    """At the versions installed here, without a local suffix such as +cpu, which is the worker's to choose."""
    lines = []
    for needed in map(Requirement, metadata.requires("mlkit-cli") or ()):
        if not needed.marker or needed.marker.evaluate({"extra": "hub"}):
            with suppress(metadata.PackageNotFoundError):
                lines.append(f"{needed.name}=={metadata.version(needed.name).partition('+')[0]}")
    return lines
