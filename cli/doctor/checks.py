"""What `mlkit doctor` looks at."""

import os
import platform
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from clearml_ops.server.settings import SETUP_HINT, find_settings
from lora_ops.export import llama_cpp
from mlkit_core.errors import MlkitError, explain
from mlkit_core.home import home_folder
from mlkit_core.operation import Request
from mlkit_core.process import Child
from mlkit_core.progress import Progress
from mlkit_core.store.database import transaction
from mlkit_core.units import format_bytes

from .operations import Diagnosis, Finding

MAIN_LIBRARIES = ("mlkit-cli", "torch", "triton", "transformers", "peft", "bitsandbytes", "clearml", "mcp")
LITTLE_DISK = 2**30


def diagnose(request: Request, progress: Progress) -> Diagnosis:
    versions = {"python": platform.python_version()} | {name: _installed(name) for name in MAIN_LIBRARIES}
    checks = [*_hardware(), _versions(versions), _clearml(), _llama_cpp(), _state()]
    return Diagnosis(ok=all(each.status != "problem" for each in checks), checks=checks, versions=versions)


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _versions(versions: dict[str, str | None]) -> Finding:
    needed = [Requirement(text) for text in metadata.requires("mlkit-cli") or ()]
    unmet = [
        f"{each.name}{each.specifier}"
        for each in needed
        if (not each.marker or each.marker.evaluate({"extra": ""}))
        and not ((found := _installed(each.name)) and each.specifier.contains(found, prereleases=True))
    ]
    detail = ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())
    fix = "Run: pip install " + " ".join(f"'{each}'" for each in unmet)
    return Finding(name="versions", status="problem" if unmet else "ok", detail=detail, fix=fix if unmet else None)


def _hardware() -> list[Finding]:
    """Asked in another process, because a broken PyTorch or driver can crash the one that loads it."""
    try:
        with Child(f"{__package__}.hardware", log=Path(os.devnull)) as child:
            return [Finding(**each) for each in child.result(Progress())]
    except MlkitError as error:
        fix = "Install PyTorch again, in the build for this machine."
        return [Finding(name="device", status="problem", detail=f"PyTorch does not work: {error.message}", fix=fix)]


def _clearml() -> Finding:
    try:
        if not (settings := find_settings()):
            detail = f"Not configured, so tasks and models come from this machine. To use a server: {SETUP_HINT}"
            return Finding(name="clearml", status="ok", detail=detail)
        from clearml_ops.server.client import Client

        Client(settings).call("projects.get_all", page=0, page_size=1, only_fields=["id"])
    except MlkitError as error:
        return Finding(name="clearml", status="problem", detail=error.message, fix=error.hint)
    return Finding(name="clearml", status="ok", detail=f"{settings.api} answers, and accepts the credentials.")


def _llama_cpp() -> Finding:
    try:
        folder, _ = (
            llama_cpp.find_converter(name).parent for name in (llama_cpp.MODEL_CONVERTER, llama_cpp.ADAPTER_CONVERTER)
        )
    except MlkitError as error:
        status: Any = "problem" if os.environ.get(llama_cpp.VARIABLE) else "warning"
        return Finding(name="llama.cpp", status=status, detail=error.message, fix=error.hint)
    return Finding(name="llama.cpp", status="ok", detail=f"{folder} has the converters for optimize export.")


def _state() -> Finding:
    try:
        with transaction() as db:
            db.execute("BEGIN IMMEDIATE")  # fails unless it can be written
            runs = db.execute("SELECT count(*) FROM runs").fetchone()[0]
        free = shutil.disk_usage(home_folder()).free
    except (MlkitError, OSError) as raised:
        error = explain(raised)
        return Finding(name="state", status="problem", detail=error.message, fix=error.hint)
    detail = f"{home_folder()}: runs {runs:,}, free {format_bytes(free)}"
    fix = "Free some space, or set MLKIT_HOME to a larger disk." if free < LITTLE_DISK else None
    return Finding(name="state", status="warning" if fix else "ok", detail=detail, fix=fix)
