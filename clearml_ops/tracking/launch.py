"""Starts the process that mirrors a run to ClearML, and waits for it when the run ends."""

from concurrent.futures import Future
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from clearml_ops.server.settings import OFFLINE_VARIABLE, find_settings, is_offline
from mlkit_core.errors import Failed, Interrupted, MlkitError, Unavailable
from mlkit_core.home import home_folder
from mlkit_core.process import Child
from mlkit_core.progress import Progress
from mlkit_core.spelling import command
from mlkit_core.store.runs import Run, find_run, update_run

if TYPE_CHECKING:
    from clearml_ops.tracking.mirror import Adoption

FINISH_SECONDS = 120
"""A run that has ended waits at most this long for its mirror."""
STOP_SECONDS = 15
"""A run that was told to stop waits at most this long for its mirror."""


class Tracking:
    """Owns the mirror process of one run.

    The mirror reads from the local store, so the trainer never waits for the server. Trouble with tracking is only a
    warning, because it must not cost the run.
    """

    def __init__(self, run_id: str, progress: Progress, adoption: "Adoption | None", parent: str | None) -> None:
        self._run_id = run_id
        self._progress = progress
        self._adoption = adoption
        self._parent = parent
        self._outcome: Future[Any] | None = None

    def start(self) -> None:
        """Start the mirror process, if ClearML is configured."""
        update_run(self._run_id, tracking_problem="")
        try:
            if is_offline():
                self._progress.warn(f"{OFFLINE_VARIABLE} is set, so the run is kept in the local store alone.")
            elif find_settings():
                job = {
                    "run_id": self._run_id,
                    "adoption": asdict(self._adoption) if self._adoption else None,
                    "parent": self._parent,
                }
                log = home_folder("logs") / f"{self._run_id}.mirror.log"
                child = Child(f"{__package__}.follow", job, detached=True, log=log)
                self._outcome = child.result_in_background(self._progress)
        except MlkitError as error:
            self._progress.warn(f"The run is not sent to ClearML. {error} Then run: {self._push_command()}")

    def finish(self) -> str | None:
        """Wait for the mirror, and return the ClearML task's id if all of the run was sent.

        The wait is needed because a CI job ends with its command, which would cut the upload short.
        """
        if not self._outcome:
            return None
        self._progress.show("Sending the rest of the run to ClearML", "info")
        failure: MlkitError | None = None
        try:
            self._outcome.result(self._seconds_to_wait())
        except TimeoutError:
            failure = Unavailable("timeout", "The upload goes on in the background.", "Wait for it.")
        except MlkitError as error:
            failure = error
        run = find_run(self._run_id)
        is_whole_job = self._adoption is not None and self._adoption.owns_job
        if failure and is_whole_job and run.status == "completed":
            # The worker may keep nothing, so a job whose adapter was not sent has failed.
            raise Failed(
                "upload_failed",
                f"The adapter was trained, but not sent. {failure.message}",
                f"It is in {run.output} on the worker. Before the job runs again, run there: {self._push_command()}",
            )
        if failure and is_whole_job and failure.code != "task_changed":
            raise _ended_without_checkpoint(run, failure)
        if failure and failure.code in ("timeout", "process_died"):
            # The mirror records any other failure itself.
            advice = f"To make sure that it arrives, run: {self._push_command()}"
            problem = f"Not all of the run is in ClearML yet. {failure.message} {advice}"
            update_run(run.id, tracking_problem=problem)
        if problem := find_run(run.id).tracking_problem:
            self._progress.warn(problem)
        return None if failure else run.clearml_id

    def _seconds_to_wait(self) -> float | None:
        if self._adoption:
            return None  # An agent's job waits until the mirror itself gives up.
        was_stopped = find_run(self._run_id).status == "stopped"
        return STOP_SECONDS if was_stopped else FINISH_SECONDS

    def _push_command(self) -> str:
        return f"{command('tasks push')} {self._run_id}"


def _ended_without_checkpoint(run: Run, failure: MlkitError) -> MlkitError:
    """Return the error of a job that has stopped or failed, and whose checkpoint may be only on its worker."""
    hint = "If the job is enqueued again, it resumes from the last checkpoint that was uploaded, or else from step 0."
    if run.status == "stopped":
        return Interrupted("stopped", f"Stopped after step {run.step:,}. {failure.message}", hint)
    return Failed("upload_failed", f"{run.status_reason} {failure.message}", hint)
