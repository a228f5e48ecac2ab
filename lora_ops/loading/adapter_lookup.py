"""Finds the adapter that a user means: in a folder, in the local store or in ClearML."""

import re
from dataclasses import replace
from pathlib import Path

from clearml_ops.server.settings import find_settings
from lora_ops.loading.adapter_files import ADAPTER_CONFIG, Adapter, read_adapter
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.runs import Run, find_run, runs_starting_with

_RUN_OR_MODEL_REFERENCE = re.compile(r"local-.*|[0-9a-f]{8,32}|https?://.*")


def find_adapter(name: str) -> Adapter:
    """Return the adapter that `name` refers to, downloading it if it is only in ClearML.

    The name is a folder, either id of the run that trained the adapter, or a ClearML model's id or URL.
    """
    folder = permitted(name)
    if folder.exists() or not _RUN_OR_MODEL_REFERENCE.fullmatch(name):
        return read_adapter(folder)
    if reference := _clearml_reference(name):
        return _from_clearml(reference)
    return _from_local_run(name)


def _clearml_reference(name: str) -> str | None:
    """Return the reference by which to fetch an adapter from ClearML, or None if the local store is to answer."""
    runs = runs_starting_with(name)
    if not runs:
        return name if find_settings() else None
    run = runs[0]
    if len(runs) > 1 or not run.clearml_id or not find_settings():
        return None
    if _still_has_adapter(run) and _name_refers_to(run, name):
        return None
    return run.clearml_id


def _from_local_run(name: str) -> Adapter:
    run = find_run(name)
    if run.status != "completed":
        message = f"The run {name} has no adapter: its status is {run.status}."
        hint = f"Let it finish, or continue it with {command('optimize train')} {flag('--resume')}."
        raise BadInput("run_unfinished", message, hint)
    if other := run.overwritten_by():
        message = f"The adapter of {name} was overwritten by the run {other}."
        hint = f"Use that run, or train again into another {flag('--output')}."
        raise NotFound("adapter_not_found", message, hint)
    return read_adapter(permitted(run.output))


def _still_has_adapter(run: Run) -> bool:
    return run.status == "completed" and not run.overwritten_by() and Path(run.output, ADAPTER_CONFIG).is_file()


def _name_refers_to(run: Run, name: str) -> bool:
    """Return whether `name` still means this run. A ClearML task that was reset and run again is another run's."""
    from clearml_ops.sources.lookup import find_task

    if run.id.startswith((name, f"local-{name}")):
        return True
    _, task = find_task("clearml", name)
    return task.details.local_id == run.id


def _from_clearml(reference: str) -> Adapter:
    """Download a ClearML model, and return the adapter that lies nearest to the top of its folder."""
    from clearml_ops.sources.downloads import fetch_model

    folder = fetch_model(reference, Progress())
    config_file = min(folder.rglob(ADAPTER_CONFIG), key=lambda path: len(path.parts), default=None)
    if config_file is None:
        raise BadInput("bad_adapter", f"The model {reference} has no {ADAPTER_CONFIG}.", "Give a LoRA adapter.")
    return replace(read_adapter(config_file.parent), clearml_id=reference)
