"""Sends a run's curves to TensorBoard and W&B, each from a process of its own that reads the local store.

So a dashboard's library is never imported beside the model, and whatever goes wrong with it is only a warning.
"""

import importlib.util
import queue
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lora_ops.choices import Dashboard
from lora_ops.launch.dashboard_writers import WRITERS
from lora_ops.launch.job import Job
from mlkit_core.errors import explain
from mlkit_core.home import home_folder
from mlkit_core.process import Channel, Child
from mlkit_core.progress import Progress
from mlkit_core.store import history
from mlkit_core.store.history import Series
from mlkit_core.store.runs import find_run

SYNC_SECONDS = 2
FINISH_SECONDS = 60
"""A run that has ended waits at most this long for its dashboards."""


class Dashboards:
    """Owns the processes that report one attempt of a run."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._used_before = job.resumed.settings.get("report_to", []) if job.resumed and not job.copy_of else []
        self._children: dict[Dashboard, tuple[Child, Future[Any]]] = {}

    def start(self) -> None:
        """Start reporting. A dashboard that the run used before it was resumed gets only the new points."""
        job = self._job
        for name in dict.fromkeys(job.settings.report_to):
            if importlib.util.find_spec(name) is None:
                self._progress.warn(f"The run is not sent to {name}, which is not installed. Run: pip install {name}")
                continue
            since = time.time() if name in self._used_before else 0
            argument = {"dashboard": name, "run_id": job.task_id, "since": since}
            child = Child(__name__, argument, log=self._log_of(name))
            outcome = child.result_in_background(self._progress, on_failure=partial(self._warn_of_failure, name))
            self._children[name] = (child, outcome)

    def finish(self) -> None:
        """Tell the processes that the run has ended, and wait until they have sent the rest."""
        for child, _ in self._children.values():
            child.send("finish")
        wait([outcome for _, outcome in self._children.values()], FINISH_SECONDS)
        for child, outcome in self._children.values():
            child.stop()
            wait([outcome])

    def _log_of(self, name: Dashboard) -> Path:
        return home_folder("logs") / f"{self._job.task_id}.{name}.log"

    def _warn_of_failure(self, name: Dashboard, error: BaseException) -> None:
        cause = explain(error).message.rstrip(".")
        self._progress.warn(f"Not all of the run was sent to {name}: {cause}. Its log is {self._log_of(name)}.")


def main(argument: dict[str, Any], channel: Channel) -> None:
    """Send the run's new points every few seconds, and once more when the parent says that the run has ended."""
    run_id = argument["run_id"]
    writer = WRITERS[argument["dashboard"]](find_run(run_id))
    last_sent: dict[Series, int] = {}
    has_ended = False
    while not has_ended:
        with suppress(queue.Empty):
            has_ended = bool(channel.requests.get(timeout=SYNC_SECONDS))
        points = history.points_after(run_id, last_sent)
        last_sent |= {(point.metric, point.variant): point.step for point in points}
        if new_points := [point for point in points if point.time >= argument["since"]]:
            writer.add_points(new_points)
    run = find_run(run_id)
    writer.close(run, history.single_values(run_id))
