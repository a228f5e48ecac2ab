"""Finds the adapter that a user means: in a folder, in the local store or in ClearML."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

from clearml_ops.server.settings import find_settings
from clearml_ops.sources.lookup import find_task, resolve_name, server_source
from clearml_ops.sources.names import is_path, may_be_name, model_named
from lora_ops.loading.adapter_files import ADAPTER_CONFIG, Adapter, read_adapter
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, Misconfigured, NotFound, Unavailable
from mlkit_core.files import is_empty
from mlkit_core.outputs.checkpoint_adapters import checkpoint_adapters, successor_of, writer_of
from mlkit_core.progress import Progress, warn_caller
from mlkit_core.spelling import command, flag
from mlkit_core.store.run_file import BEST_FILE, CHECKPOINT_FILE, recorded_run
from mlkit_core.store.runs import ALIVE, Run, find_run, runs_starting_with

_RUN_OR_MODEL_REFERENCE = re.compile(r"local-.*|[0-9a-f]{8,32}|https?://.*")


def find_adapter(name: str) -> Adapter:
    """Return the adapter that `name` refers to, downloading it if it is only in ClearML.

    The name is a folder, the id or name of the run that trained the adapter, or a ClearML model's id, name or URL.
    A stopped run, or its folder, stands for its latest checkpoint.
    """
    folder = permitted(name)
    if holds_adapter(folder):
        return _from_folder(folder)
    # A folder with other files in it is not passed over for a run that happens to have its name.
    reference = None if folder.is_dir() and not is_empty(folder) else id_of_adapter(name)
    if reference is None:
        return read_adapter(folder)  # This raises an error that says what the folder lacks.
    if clearml_reference := _clearml_reference(reference):
        return _from_clearml(clearml_reference)
    return _from_local_run(reference)


def holds_adapter(folder: Path) -> bool:
    """Return whether a folder has an adapter, or a run that has yet to finish one."""
    return (folder / ADAPTER_CONFIG).is_file() or (folder / CHECKPOINT_FILE).is_file()


def id_of_adapter(name: str) -> str | None:
    """Return the id or the address of the run or ClearML model that a text refers to, or None if it is neither."""
    if is_path(name):
        return None
    looks_like_id = bool(_RUN_OR_MODEL_REFERENCE.fullmatch(name))
    if looks_like_id and runs_starting_with(name):
        return name
    try:
        reference = _id_for_name(name)
    except (Unavailable, Misconfigured) as error:
        if looks_like_id:
            raise
        warn_caller(f"{error.message} So only this machine's runs were searched for {name}.")
        return None
    return reference if looks_like_id or reference != name else None


def _id_for_name(name: str) -> str:
    """Return the id of the run, or else of the ClearML model, that has a name. Return any other text as it is."""
    reference = resolve_name("auto", name)
    if reference == name and may_be_name(name) and find_settings():
        model = model_named(server_source(), name)
        return model.id if model else name
    return reference


def _from_folder(folder: Path) -> Adapter:
    """Return a folder's adapter, or else that of the run that has stopped there."""
    run_id = writer_of(folder / CHECKPOINT_FILE)
    if run_id is None:
        return read_adapter(folder)
    if (folder / ADAPTER_CONFIG).is_file():
        if run_id != recorded_run(folder).task_id:
            warn_caller(f"The adapter in {folder} is from before the run {run_id}, which has not finished there.")
        return read_adapter(folder)
    runs = runs_starting_with(run_id)
    # The folder may be a copy, or may have come from another machine.
    is_runs_own = bool(runs) and Path(runs[0].output) == folder.resolve()
    status = runs[0].status if is_runs_own else "stopped"
    try:
        return _latest_checkpoint(folder, run_id, status)
    except BadInput as error:
        raise NotFound("adapter_not_found", error.message, error.hint) from error


def _latest_checkpoint(output: Path, run_id: str, status: str) -> Adapter:
    """Return the adapter of a stopped run's latest checkpoint. For any other unfinished run, raise and name it.

    A script that waits for a run must not be handed half an adapter because the run is still going or has failed.
    """
    checkpoints = checkpoint_adapters(output, run_id)
    if checkpoints and status == "stopped":
        latest = checkpoints[-1]
        warn_caller(f"The run {run_id} was stopped, so its adapter is the checkpoint of step {latest.step:,}.")
        return read_adapter(permitted(latest.folder))
    if status in ALIVE:
        hint = f"Wait for it with: {command('tasks wait')} {run_id}"
    else:
        flags = f"{flag('--resume', True)} {flag('--output', shlex.quote(str(output)))}"
        hint = f"Continue it with: {command('optimize train')} {flags}"
        if checkpoints or writer_of(output / BEST_FILE) == run_id:
            hint += f". Or end it with: {command('optimize cancel')} {run_id} {flag('--save', True)}"
    if checkpoints:
        hint = f"Its latest checkpoint is the adapter {checkpoints[-1].folder}. {hint}"
    raise BadInput("run_unfinished", f"The run {run_id} has no adapter: its status is {status}.", hint)


def _clearml_reference(name: str) -> str | None:
    """Return the reference by which to fetch an adapter from ClearML, or None if the local store is to answer."""
    runs = runs_starting_with(name)
    if not runs:
        return name if find_settings() else None
    run = runs[0]
    if len(runs) > 1 or not run.clearml_id or not find_settings():
        return None
    has_checkpoint_here = run.status != "completed" and bool(checkpoint_adapters(Path(run.output), run.id))
    if (has_checkpoint_here or _still_has_adapter(run)) and _name_refers_to(run, name):
        return None
    return run.clearml_id


def _from_local_run(name: str) -> Adapter:
    run = find_run(name)
    if successor := successor_of(run):
        message = f"The run {run.id} has no adapter: it is {run.status}, and the run {successor} has taken its folder."
        raise BadInput("run_unfinished", message, "Use that run. If you moved this one's files, give their folder.")
    if run.status != "completed":
        return _latest_checkpoint(Path(run.output), run.id, run.status)
    if other := run.overwritten_by():
        message = f"The adapter of {name} was overwritten by the run {other}."
        hint = f"Use that run, or train again into another {flag('--output')}."
        raise NotFound("adapter_not_found", message, hint)
    adapter = read_adapter(permitted(run.output))
    # A job must record the id that it was given, and not a folder of the worker that happened to train the adapter.
    return replace(adapter, clearml_id=run.clearml_id) if name == run.clearml_id else adapter


def _still_has_adapter(run: Run) -> bool:
    return run.status == "completed" and not run.overwritten_by() and Path(run.output, ADAPTER_CONFIG).is_file()


def _name_refers_to(run: Run, name: str) -> bool:
    """Return whether `name` still means this run. A ClearML task that was reset and run again is another run's."""
    if run.id.startswith((name, f"local-{name}")):
        return True
    _, task = find_task("clearml", name)
    return task.details.local_id == run.id


def _from_clearml(reference: str) -> Adapter:
    """Download a ClearML model, and return the adapter that lies nearest to the top of its folder."""
    from clearml_ops.sources.downloads import fetch_model

    folder = fetch_model(reference, Progress())
    if run_id := writer_of(folder / CHECKPOINT_FILE):
        return _latest_checkpoint(folder, run_id, "stopped")
    config_file = min(folder.rglob(ADAPTER_CONFIG), key=lambda path: len(path.parts), default=None)
    if config_file is None:
        raise BadInput("bad_adapter", f"The model {reference} has no {ADAPTER_CONFIG}.", "Give a LoRA adapter.")
    return replace(read_adapter(config_file.parent), clearml_id=reference)
