"""The process that mirrors a run while it trains. It can be killed and started again at any time."""

import time
from contextlib import suppress
from typing import Any

from clearml_ops.server.client import Client
from clearml_ops.server.settings import require_settings
from clearml_ops.tracking.mirror import Adoption, Mirror
from mlkit_core.errors import MlkitError, Unavailable, explain
from mlkit_core.process import Channel
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.store.runs import ALIVE, Run, find_run, update_run

ROUND_SECONDS, RETRY_SECONDS, POLL_SECONDS = 2, 8, 0.2
GIVE_UP_SECONDS = 3600
"""How long to sit out an outage after the run has ended. `tasks push` sends the rest."""
JOB_WAIT_SECONDS = 600
"""How much of that a job waits, since its worker may keep nothing."""


def follow(mirror: Mirror, channel: Channel) -> None:
    """The channel gets the outcome of the first try after the run's end, which is what the trainer waits for."""
    while True:
        run, pause = find_run(mirror.run_id), ROUND_SECONDS
        try:
            _note_problem(run, mirror.sync())
            if run.status not in ALIVE:
                return
        except Exception as raised:
            error, pause = explain(raised), RETRY_SECONDS
            problem = f"Not all of the run is in ClearML. {error.message} To send the rest: mlkit tasks push {run.id}"
            _note_problem(run, str(error) if error.code == "task_changed" else problem)
            since_end = time.time() - (run.finished or time.time())
            may_pass = isinstance(error, Unavailable) or error.code == "not_a_clearml_server"  # as a proxy answers
            if error.code == "task_changed" or (
                run.status not in ALIVE and (not may_pass or since_end > GIVE_UP_SECONDS)
            ):
                raise
            if run.status not in ALIVE and (not mirror.adoption or since_end > JOB_WAIT_SECONDS):
                channel.fail(error)
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline and find_run(run.id).status == run.status:
            time.sleep(POLL_SECONDS)


def _note_problem(run: Run, problem: str) -> None:
    if problem != run.tracking_problem:
        with suppress(MlkitError):
            update_run(run.id, tracking_problem=problem)
            if problem and not run.tracking_problem:
                RunRecorder(run.id).log(problem, "warning")


def main(job: dict[str, Any], channel: Channel) -> None:
    adoption = job["adoption"] and Adoption(**job["adoption"])
    follow(Mirror(job["run_id"], Client(require_settings()), adoption=adoption, parent=job["parent"]), channel)
