"""Reads and reports to the ClearML task of the agent's job that this process runs in."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clearml_ops.domain.entities import CHECKPOINT, PARAMETER_SECTION
from clearml_ops.server.client import Client
from clearml_ops.server.settings import require_settings
from clearml_ops.sources.interface import TaskRecord
from clearml_ops.sources.server import ServerSource
from clearml_ops.sources.server_documents import CAUSE_MARK, CAUSE_TIME_MARK, Document
from clearml_ops.sources.transfer import fetch_checked, unpack
from clearml_ops.tracking.script import ENTRY_POINT
from clearml_ops.tracking.tasks import DATASETS_SECTION, RECORDED_PARAMETERS
from mlkit_core.errors import Interrupted, MlkitError, NotFound
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

_KNOWN_SECTIONS = (PARAMETER_SECTION, DATASETS_SECTION, "properties")


@dataclass(frozen=True)
class JobTask:
    """Holds the job's task as it was when the job began, and the server that has it."""

    source: ServerSource
    record: TaskRecord

    @classmethod
    def find(cls, task_id: str) -> "JobTask":
        """Read the task that CLEARML_TASK_ID names."""
        source = ServerSource(Client(require_settings()))
        found = source.tasks_starting_with([task_id])
        if not found:
            message = f"CLEARML_TASK_ID names the task {task_id}, which ClearML does not have."
            raise NotFound("task_not_found", message, f"Unset it, or pass {flag('--track', False)}.")
        return cls(source, found[0])

    @property
    def id(self) -> str:
        return self.record.details.id

    @property
    def owns_job(self) -> bool:
        """Return whether mlkit is the whole job, and not a step of someone's script."""
        return self.record.entry_point in (ENTRY_POINT, "") or "-m mlkit_cli" in self.record.entry_point

    @property
    def agent_has_log(self) -> bool:
        """Return whether an agent already sends this process's output to the task."""
        return bool(os.environ.get("CLEARML_WORKER_ID"))

    def parameters(self, section: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the parameters as mlkit recorded them, and those in `section` that were edited or added since.

        A parameter that was emptied has the value None.
        """
        recorded = self.source.configurations(self.id).get(RECORDED_PARAMETERS)
        if not isinstance(recorded, dict):
            recorded = {}
        stored = self.record.parameters.get(section, {})
        current = {name.replace("-", "_"): normalized(value) for name, value in stored.items()}
        edits = {name: value for name, value in current.items() if value != normalized(recorded.get(name))}
        return recorded, edits

    def stray_parameters(self) -> list[str]:
        """Return the full names of the parameters that are in sections which mlkit does not read."""
        stray = []
        for section, values in self.record.parameters.items():
            if section not in _KNOWN_SECTIONS:
                stray += [f"{section}/{name}" for name in values]
        return stray

    def fetch_checkpoint(self, folder: Path, progress: Progress) -> bool:
        """Download the checkpoint of the job's last try into `folder`, and return whether there was one."""
        artifact = next((each for each in self.record.artifacts if each.key == CHECKPOINT), None)
        if artifact is None:
            return False
        progress.note("Downloading the checkpoint of the job's last try")
        folder.mkdir(parents=True, exist_ok=True)
        archive = folder / "checkpoint.zip"
        fetch_checked(self.source, artifact, archive, progress)
        unpack(archive, own_folder=False)
        return True

    def report_error(self, error: MlkitError) -> None:
        """End the task with the error as its reason, unless a mirror has already ended it.

        The agent then replaces that reason by the exit code, so the error is also kept in the runtime properties.
        """
        if not self.owns_job:
            return
        client = self.source.client
        with suppress(MlkitError):
            if self._read("status")["status"] == "in_progress":
                status = "stopped" if isinstance(error, Interrupted) else "failed"
                client.call(f"tasks.{status}", task=self.id, status_reason=str(error))
            task = self._read("status", "status_changed", "runtime")
            if task["status"] in ("failed", "stopped"):
                marks = {CAUSE_MARK: str(error), CAUSE_TIME_MARK: task["status_changed"]}
                client.call("tasks.edit", task=self.id, runtime=(task.get("runtime") or {}) | marks, force=True)

    def _read(self, *fields: str) -> Document:
        tasks: list[Document] = self.source.client.call("tasks.get_all", id=[self.id], only_fields=fields)["tasks"]
        if not tasks:
            raise NotFound("task_not_found", f"The task {self.id} was deleted.", "Start the job again.")
        return tasks[0]


def normalized(value: Any) -> Any:
    """Read a list of strings from its JSON, and "" as None. The web app and ClearML's optimizer write only text."""
    if isinstance(value, str) and value.startswith('["'):
        with suppress(ValueError):
            return json.loads(value)
    return None if value == "" else value
