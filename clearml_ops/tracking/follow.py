"""Runs the process that mirrors a run while it trains. It can be killed and started again at any time."""

import time
from contextlib import suppress
from typing import Any

from clearml_ops.server.client import Client
from clearml_ops.server.settings import require_settings
from clearml_ops.tracking.mirror import Adoption, Mirror
from mlkit_core.errors import MlkitError, Unavailable, explain
from mlkit_core.process import Channel
from mlkit_core.spelling import command
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.store.runs import ALIVE, Run, find_run, update_run

SYNC_SECONDS = 2
RETRY_SECONDS = 8
POLL_SECONDS = 0.2
GIVE_UP_SECONDS = 3600
"""The mirror keeps trying through an outage for this long after the run has ended. `tasks push` sends the rest."""
JOB_WAIT_SECONDS = 600
"""An agent's job waits for this much of that time, because its worker may keep nothing."""


def follow(mirror: Mirror, channel: Channel) -> None:
    """Sync the run every few seconds, until it has ended and the server has all of it.

    The trainer waits on `channel` for the outcome of the first sync after the run's end. If that fails, the trainer is
    told so and exits, while this process keeps trying.
    """
    while True:
        run = find_run(mirror.run_id)
        has_ended = run.status not in ALIVE
        try:
            _record_problem(run, mirror.sync())
            if has_ended:
                return
            pause = SYNC_SECONDS
        except Exception as raised:
            error = explain(raised)
            if error.code == "task_changed":  # Someone has taken the task away, so trying again cannot help.
                _record_problem(run, str(error))
                raise
            push = f"{command('tasks push')} {run.id}"
            _record_problem(run, f"Not all of the run is in ClearML. {error.message} To send the rest: {push}")
            if not run.tracking_problem and not has_ended:
                channel.warn(f"{error.message} mlkit keeps trying.")
            if has_ended:
                seconds_since_end = time.time() - run.finished if run.finished else 0
                if not _is_transient(error) or seconds_since_end > GIVE_UP_SECONDS:
                    raise
                if not mirror.adoption or seconds_since_end > JOB_WAIT_SECONDS:
                    channel.fail(error)
            pause = RETRY_SECONDS
        _sleep_unless_status_changes(run, pause)


def _is_transient(error: MlkitError) -> bool:
    """Return whether an error may pass. A proxy in front of a server that is down answers with a page of its own."""
    return isinstance(error, Unavailable) or error.code == "not_a_clearml_server"


def _sleep_unless_status_changes(run: Run, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and find_run(run.id).status == run.status:
        time.sleep(POLL_SECONDS)


def _record_problem(run: Run, problem: str) -> None:
    """Store the run's tracking problem, where an empty one clears it. Log it if the run had none before."""
    if problem != run.tracking_problem:
        with suppress(MlkitError):
            update_run(run.id, tracking_problem=problem)
            if problem and not run.tracking_problem:
                RunRecorder(run.id).log(problem, "warning")


def main(job: dict[str, Any], channel: Channel) -> None:
    """Mirror the run that `Tracking.start` named. This is the child process's entry point."""
    adoption = Adoption(**job["adoption"]) if job["adoption"] else None
    mirror = Mirror(job["run_id"], Client(require_settings()), adoption=adoption, parent=job["parent"])
    follow(mirror, channel)
