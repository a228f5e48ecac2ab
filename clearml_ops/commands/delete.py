"""Handles `tasks delete`, which removes a run from the local store and may delete the files that it wrote."""

import os
from contextlib import suppress
from pathlib import Path

from clearml_ops.commands.requests import DeleteRequest
from clearml_ops.commands.results import Deleted
from clearml_ops.sources.local import adapter_files
from clearml_ops.sources.lookup import find_task
from mlkit_core.errors import BadInput
from mlkit_core.files import sole_writer
from mlkit_core.home import home_folder
from mlkit_core.outputs.checkpoint_adapters import checkpoint_adapters, remove_checkpoint_adapter, writer_of
from mlkit_core.outputs.hashes import is_plain_file
from mlkit_core.outputs.kinds import ADAPTER, PARENT_COPY
from mlkit_core.outputs.publishing import withdraw
from mlkit_core.progress import Progress
from mlkit_core.spelling import command
from mlkit_core.store.run_file import (
    ADAPTER_WEIGHTS,
    BEST_FILE,
    CHECKPOINT_FILE,
    RUN_FILE,
    TENSORBOARD_FOLDER,
    RecordedRun,
)
from mlkit_core.store.runs import ALIVE, Run, delete_run, find_run


def delete_task(request: DeleteRequest, progress: Progress) -> Deleted:
    """Forget a run that has ended, with its logs. Its task in ClearML is left alone."""
    _, task = find_task("local", request.task_id)
    run = find_run(task.details.id)
    if run.status in ALIVE:
        hint = f"Stop it with: {command('optimize cancel')} {run.id}"
        raise BadInput("run_in_progress", f"The run {run.id} is {run.status}.", hint)
    folder = Path(run.output)
    files: list[str] = []
    with progress.collecting_warnings() as warnings:
        if request.files and folder.is_dir():
            with sole_writer(folder):
                files = _delete_files(run, folder, progress)
            with suppress(OSError):  # The folder stays if it holds other files.
                folder.rmdir()
        else:
            _mark_adapter_with_its_run(run, folder)
        delete_run(run.id)
        for log in home_folder("logs").glob(f"{run.id}.*"):
            log.unlink(missing_ok=True)
        if run.clearml_id:
            progress.warn(f"Its task in ClearML, {run.clearml_id}, stays.")
    return Deleted(
        task_id=run.id,
        deleted_files=[str(folder / name) for name in files],
        folder=str(folder) if folder.exists() else None,
        warnings=warnings,
    )


def _mark_adapter_with_its_run(run: Run, folder: Path) -> None:
    """Write the run's id beside an adapter that stays, if the folder does not name a run yet.

    Once the run is forgotten, an earlier run into the same folder would otherwise be taken for the adapter's maker.
    """
    has_adapter = adapter_files(run) and ADAPTER.present_files(folder)
    if has_adapter and not os.path.lexists(folder / RUN_FILE):
        RecordedRun(run.id, {}).write(folder)


def _delete_files(run: Run, folder: Path, progress: Progress) -> list[str]:
    """Delete the files that the run wrote and that have not changed since, and return their names."""
    kinds = []
    names = [name for name in (BEST_FILE, CHECKPOINT_FILE) if writer_of(folder / name) == run.id]
    if CHECKPOINT_FILE in names:
        kinds.append(PARENT_COPY)
        names += PARENT_COPY.own_files(folder)
        # A run that began as a copy of another writes its best weights in that one's name.
        if BEST_FILE not in names and writer_of(folder / BEST_FILE):
            names.append(BEST_FILE)

    if run.status == "completed" and not run.overwritten_by():
        unchanged = ADAPTER.own_files(folder)
        if os.path.lexists(folder / ADAPTER_WEIGHTS) and ADAPTER_WEIGHTS not in unchanged:
            progress.warn(f"The weights in {folder} may not be the ones that this run wrote, so that adapter stays.")
        else:
            kinds.append(ADAPTER)
            names += unchanged
            if changed := [name for name in ADAPTER.present_files(folder) if name not in unchanged]:
                progress.warn(f"These files in {folder} may have been edited, so they stay: {', '.join(changed)}.")
    events = [str(path.relative_to(folder)) for path in folder.glob(f"{TENSORBOARD_FOLDER}/{run.id}/events.out.*")]
    names += [name for name in events if is_plain_file(folder, name)]
    deleted = withdraw(folder, kinds, names)
    for checkpoint in checkpoint_adapters(folder, run.id):
        deleted += [str(path.relative_to(folder)) for path in remove_checkpoint_adapter(checkpoint, progress.warn)]
    return deleted
