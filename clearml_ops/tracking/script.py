"""Provides what a ClearML agent needs to run a task: a script, and a copy of this mlkit.

mlkit is on no package index, so the installed code is zipped and uploaded, and the script downloads it.
"""

import hashlib
import importlib.util
import io
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from pprint import pformat
from types import MappingProxyType
from typing import Any, NamedTuple

import requests

from clearml_ops.server.client import Client
from clearml_ops.server.settings import FILES_ALIAS_VARIABLE
from clearml_ops.sources.transfer import upload_file

ENTRY_POINT = "mlkit_job.py"
_PACKAGES = ("mlkit_cli", "session_ops", "lora_ops", "clearml_ops", "mlkit_core")
_SCRIPT = '''"""Runs `mlkit optimize train` with this task's Args, on the mlkit that created the task."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile

FILE_SERVER = {file_server!r}
PACKAGE = {package!r}
SHA256 = "{sha256}"
FILES = {files}
FLAGS = {flags}

# This runs in another process, because ClearML's SDK patches the one that imports it. It looks on the worker's own
# file server too, which may be the same one under another address, and prints the one that had the package.
FETCH = """
import os, shutil, sys
import clearml
from clearml.backend_api import Session
from clearml.config import config_obj

verify = os.environ.get("CLEARML_API_HOST_VERIFY_CERT") or str(config_obj.get("api.verify_certificate", True))
if verify.lower() not in ("true", "1"):
    os.environ["CLEARML_API_HOST_VERIFY_CERT"] = os.path.expanduser(verify)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        os.environ.pop(name, None)
file_server, package, target = sys.argv[1:]
for server in dict.fromkeys([Session.get_files_server_host().rstrip("/"), file_server]):
    try:
        shutil.copy(clearml.StorageManager.get_local_copy(server + package, extract_archive=False), target)
    except Exception:
        continue
    print(server)
    break
"""

with tempfile.TemporaryDirectory() as folder:
    archive = os.path.join(folder, "mlkit.zip")
    fetch = subprocess.run([sys.executable, "-c", FETCH, FILE_SERVER, PACKAGE, archive], capture_output=True, text=True)
    if not os.path.exists(archive):
        print(fetch.stdout + fetch.stderr, file=sys.stderr)
        sys.exit(
            "This worker cannot download " + FILE_SERVER + PACKAGE + ". In its clearml.conf, set api.files_server to "
            "its address for that file server, and api.verify_certificate to the CA bundle if that is private."
        )
    with open(archive, "rb") as file:
        if hashlib.sha256(file.read()).hexdigest() != SHA256:
            sys.exit(FILE_SERVER + PACKAGE + " is not the mlkit that created this task.")
    if fetch.stdout.splitlines()[-1] != FILE_SERVER:
        os.environ["{alias_variable}"] = FILE_SERVER
    shutil.unpack_archive(archive, folder)
    sys.path.insert(0, folder)
    from mlkit_cli.main import run

    # The user's own files travel in this script, so that a clone of the task has them too.
    users_folder = tempfile.mkdtemp(dir=folder)
    for name, text in FILES.items():
        with open(os.path.join(users_folder, name), "wb") as file:
            file.write(text.encode("latin-1"))
    flags = [os.path.join(users_folder, each) if each.rpartition(":")[0] in FILES else each for each in FLAGS]
    code = run(["optimize", "train", *flags])
sys.exit({{0: 0, 130: 2}}.get(code, 1))  # to an agent, 2 means stopped
'''


class UserCode(NamedTuple):
    """Holds the Python files that a job needs, and the flags of `optimize train` that make it run them."""

    files: Mapping[str, bytes] = MappingProxyType({})
    """Each file's content is under its name, without a folder."""
    flags: Sequence[str] = ()
    """A value of the form FILE:FUNCTION is given the folder that the worker has put the file in."""


NO_USER_CODE = UserCode()


def job_script(client: Client, requirements: Sequence[str], code: UserCode = NO_USER_CODE) -> dict[str, Any]:
    """Return the `script` field of a task.

    It names no repository, because the agent would clone that. The agent then takes `diff` as the script's text.
    """
    # Latin-1 keeps any file's very bytes, and so its hash, while ASCII source stays readable.
    files = pformat({name: content.decode("latin-1") for name, content in code.files.items()}, width=120)
    text = _SCRIPT.format(
        file_server=client.settings.files,
        package=_package_path(),
        alias_variable=FILES_ALIAS_VARIABLE,
        sha256=_package_digest(),
        files=files,
        flags=list(code.flags),
    )
    return {
        "repository": "",
        "entry_point": ENTRY_POINT,
        "working_dir": ".",
        "binary": f"python{sys.version_info.major}.{sys.version_info.minor}",
        "diff": text.encode("ascii", "backslashreplace").decode(),
        "requirements": {"pip": "\n".join(requirements) + "\n"},
    }


def upload_package(client: Client) -> None:
    """Upload the zip of this mlkit, unless the file server already has this version of it."""
    url = client.settings.files + _package_path()
    with suppress(requests.RequestException):
        if url.startswith("http") and client.fetch(url).content == _package():
            return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mlkit.zip")
        path.write_bytes(_package())
        upload_file(client, path, url)


def _package_path() -> str:
    return f"/mlkit/packages/mlkit-{_package_digest()[:16]}.zip"


def _package_digest() -> str:
    return hashlib.sha256(_package()).hexdigest()


@cache
def _package() -> bytes:
    """Return a zip of the installed mlkit, which has the same bytes whenever the code is the same.

    It includes the native kernels. A worker on which those do not load trains without them, and says so.
    """
    distribution = metadata.distribution("mlkit-cli")
    files = {f"mlkit_cli-{distribution.version}.dist-info/METADATA": _metadata_file(distribution).encode()}
    for name in _PACKAGES:
        spec: Any = importlib.util.find_spec(name)
        folder = Path(spec.origin).parent
        for path in folder.rglob("*"):
            if path.suffix in (".py", ".so"):
                files[f"{name}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(files):
            # A bare ZipInfo has a fixed date, which keeps the bytes the same.
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _metadata_file(distribution: metadata.Distribution) -> str:
    """Return the METADATA from which the unpacked mlkit reads its own version and requirements."""
    lines = ["Metadata-Version: 2.1", "Name: mlkit-cli", f"Version: {distribution.version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in distribution.requires or ()]
    return "\n".join(lines) + "\n"
