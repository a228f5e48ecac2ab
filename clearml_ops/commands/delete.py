"""`tasks delete`."""

import json
from contextlib import suppress
from pathlib import Path

from clearml_ops.commands.lookup import find_task
from clearml_ops.commands.requests import DeleteRequest
from clearml_ops.commands.results import Deleted
from clearml_ops.sources.local import adapter_files
from mlkit_core.errors import BadInput
from mlkit_core.files import sole_writer
from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.store.run_file import BEST_FILE, CHECKPOINT_FILE, RecordedRun, recorded_run
from mlkit_core.store.runs import ALIVE, Run, delete_run, find_run


def delete_task(request: DeleteRequest, progress: Progress) -> Deleted:
    run = find_run(find_task("local", request.task_id)[1].details.id)
    if run.status in ALIVE:
        raise BadInput(
            "run_in_progress", f"The run {run.id} is {run.status}.", f"Stop it with: mlkit optimize cancel {run.id}"
        )
    folder, files = Path(run.output), list[Path]()
    if request.files and folder.is_dir():
        with sole_writer(folder):
            for path in (files := adapter_files(run) + _checkpoint_files(run)):
                path.unlink()
        with suppress(OSError):  # it holds other files
            folder.rmdir()
    elif adapter_files(run) and not recorded_run(folder).task_id:
        RecordedRun(run.id, {}).write(folder)  # or an earlier run into this folder would pass for its adapter's
    delete_run(run.id)
    for log in home_folder("logs").glob(f"{run.id}.*"):
        log.unlink()
    warnings = [f"Its task in ClearML, {run.clearml_id}, stays."] if run.clearml_id else []
    return Deleted(
        task_id=run.id,
        deleted_files=list(map(str, files)),
        folder=str(folder) if folder.exists() else None,
        warnings=progress.warn_all(warnings),
    )


def _checkpoint_files(run: Run) -> list[Path]:
    from safetensors import SafetensorError, safe_open

    folder = Path(run.output)
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):
        with safe_open(folder / CHECKPOINT_FILE, framework="numpy") as file:
            owner = json.loads(file.metadata()["state"])["task_id"]
        return [path for name in (BEST_FILE, CHECKPOINT_FILE) if owner == run.id and (path := folder / name).exists()]
    return []
