"""Finds and removes the adapters that a run saves with its checkpoints, in OUTPUT/checkpoint-STEP/.

Each is a whole PEFT adapter with a record of its own files. A folder with such a name that another program wrote has no
mlkit_run.json with a step, and is never touched.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlkit_core.files import files_in, sole_writer
from mlkit_core.outputs.kinds import ADAPTER
from mlkit_core.outputs.publishing import withdraw
from mlkit_core.store.conversations import all_open
from mlkit_core.store.registry import all_registered
from mlkit_core.store.run_file import ADAPTER_WEIGHTS, CHECKPOINT_FILE, recorded_run
from mlkit_core.store.runs import ALIVE, Run, latest_run_in, select_runs


class CheckpointAdapter(NamedTuple):
    """A run's adapter as it was after one of its steps."""

    step: int
    folder: Path
    task_id: str

    def files(self) -> list[Path]:
        """Return the paths of all the files in its folder."""
        return [self.folder / name for name in files_in(self.folder)]


def folder_for_step(output: Path, step: int) -> Path:
    return output / f"checkpoint-{step}"


def checkpoint_adapters(output: Path, run_id: str | None = None) -> list[CheckpointAdapter]:
    """Return the checkpoints' adapters in a run's folder, the earliest first. By default those of any run."""
    found = []
    for folder in output.glob("checkpoint-*"):
        run = recorded_run(folder)
        if run.task_id is None or run.checkpoint_step is None or folder.is_symlink():
            continue
        # A user who renames a checkpoint means to keep it.
        has_own_name = folder == folder_for_step(output, run.checkpoint_step)
        if has_own_name and run_id in (None, run.task_id):
            found.append(CheckpointAdapter(run.checkpoint_step, folder, run.task_id))
    return sorted(found)


def remove_checkpoint_adapter(adapter: CheckpointAdapter, warn: Callable[[str], None]) -> list[Path]:
    """Delete the files that are still as mlkit wrote them, and return their paths. With other weights, all stay."""
    folder = adapter.folder
    with sole_writer(folder):
        unchanged = ADAPTER.own_files(folder)
        if ADAPTER_WEIGHTS not in unchanged:
            warn(f"The weights in {folder} are not the ones that mlkit wrote, so that checkpoint stays.")
            return []
        removed = withdraw(folder, [ADAPTER], unchanged)
    with suppress(OSError):  # The folder stays if it holds other files.
        folder.rmdir()
    return [folder / name for name in removed]


def user_of(adapter: CheckpointAdapter) -> str | None:
    """Describe a conversation, a registered name or an unfinished run that needs this adapter, if there is one."""
    folder = str(adapter.folder)
    users = [f"the conversation {each.id}" for each in all_open() if each.adapter == folder]
    users += [f"the registered name {each.name}" for each in all_registered() if each.adapter == folder]
    for run in select_runs("WHERE status != 'completed'"):
        # A run keeps its own copy of the adapter that it continues, but only from its first checkpoint on.
        has_yet_to_copy = run.status in ALIVE and run.step == 0 and run.parameters.get("adapter") == folder
        if has_yet_to_copy or run.parameters.get("teacher") == folder:
            users.append(f"the run {run.id}")
    return next(iter(users), None)


def successor_of(run: Run) -> str | None:
    """Return the id of a later run that has taken over an unfinished run's folder, if there is one."""
    if run.status not in ("stopped", "failed"):
        return None
    output = Path(run.output)
    latest = latest_run_in(output)
    if latest is None or latest.id == run.id or writer_of(output / CHECKPOINT_FILE) == run.id:
        return None
    return latest.id


def writer_of(path: Path) -> str | None:
    """Return the id of the run that a checkpoint or a file of best weights names as its own."""
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata()
        # A checkpoint keeps the id in its training state, and the best weights keep it in the metadata itself.
        fields = json.loads(metadata["state"]) if "state" in metadata else metadata
        return str(fields["task_id"])
    return None
