"""Starts the process that mirrors a run, and waits for its last word."""

import math
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

from clearml_ops.server.settings import OFFLINE_VARIABLE, find_settings, is_offline
from mlkit_core.errors import Failed, MlkitError, Unavailable
from mlkit_core.home import home_folder
from mlkit_core.process import Child
from mlkit_core.progress import Progress
from mlkit_core.store.runs import find_run, update_run

if TYPE_CHECKING:
    from clearml_ops.tracking.mirror import Adoption

FINISH_SECONDS, STOP_SECONDS = 120, 15
"""The longest that a run waits for its mirror: once it has ended, and once it has been told to stop."""


class Tracking:
    """Trouble here is a warning: it must not cost the run. The mirror reads the store, so the trainer never waits."""

    def __init__(self, run_id: str, progress: Progress, adoption: "Adoption | None", parent: str | None) -> None:
        self._run_id, self._progress, self._adoption, self._parent = run_id, progress, adoption, parent
        self._child: Child | None = None

    def start(self) -> None:
        update_run(self._run_id, tracking_problem="")
        try:
            if is_offline():
                self._progress.warn(f"{OFFLINE_VARIABLE} is set, so the run is kept in the local store alone.")
            elif find_settings():
                job = {
                    "run_id": self._run_id,
                    "adoption": self._adoption and asdict(self._adoption),
                    "parent": self._parent,
                }
                log = home_folder("logs") / f"{self._run_id}.mirror.log"
                self._child = Child(f"{__package__}.follow", job, detached=True, log=log)
        except MlkitError as error:
            self._progress.warn(f"The run is not sent to ClearML. {error} Then run: mlkit tasks push {self._run_id}")

    def finish(self) -> str | None:
        """The ClearML task's id once it is complete. A CI job ends with its command, and would cut the upload short."""
        if not self._child:
            return None
        self._progress.show("Sending the rest of the run to ClearML", "info")
        was_stopped, failure = find_run(self._run_id).status == "stopped", None
        try:
            self._child.result(
                _Deadline(math.inf if self._adoption else STOP_SECONDS if was_stopped else FINISH_SECONDS)
            )
        except MlkitError as error:
            failure = error
        run = find_run(self._run_id)
        if failure and self._adoption and self._adoption.owns_job and run.status == "completed":
            raise Failed(
                "upload_failed",
                f"The adapter was trained, but not sent. {failure.message}",
                f"It is in {run.output} on the worker. Before the job runs again, run there: mlkit tasks push {run.id}",
            )
        if failure and failure.code in ("timeout", "process_died"):
            problem = (
                f"Not all of the run is in ClearML yet. {failure.message} To be sure of it: mlkit tasks push {run.id}"
            )
            update_run(run.id, tracking_problem=problem)
        if problem := find_run(run.id).tracking_problem:
            self._progress.warn(problem)
        return None if failure else run.clearml_id


class _Deadline(Progress):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._end = time.monotonic() + seconds

    def check_stop(self) -> None:
        if time.monotonic() > self._end:
            raise Unavailable("timeout", "The upload goes on in the background.", "Wait for it.")
