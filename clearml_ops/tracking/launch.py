"""Starts the process that mirrors a run, for training and for `tasks push`."""

import importlib.util
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from clearml_ops.lookup import find_task, require_settings
from clearml_ops.requests import PushRequest
from clearml_ops.results import Push
from clearml_ops.server.settings import ServerSettings, find_settings
from mlkit_core.errors import Failed, Misconfigured, MlkitError, Unavailable
from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.store.mirrors import find_mirror

FINISH_SECONDS = 120
"""The longest that a finished run waits for its mirror, and only while the server answers."""
WATCH_SECONDS = 2


class Mirroring:
    """A mirror process. It reads the run from the store, so the trainer never waits on it."""

    def __init__(self, run_id: str, settings: ServerSettings, follow: bool) -> None:
        if importlib.util.find_spec("clearml") is None:
            raise Misconfigured("missing_extra", "The clearml package is not installed.", "Run: pip install clearml")
        self._run_id, self._settings = run_id, settings
        self.log: Path = home_folder("logs") / f"{run_id}.mirror.log"
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "clearml_ops.tracking.mirror", run_id, *["--follow"] * follow],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=follow,
            )

    def finish(self, seconds: float) -> Push:
        """Wait until all is sent. Raises if the server is down or refuses, or time runs out."""
        from clearml_ops.server.client import Client

        client, deadline = Client(self._settings), time.monotonic() + seconds
        while self.process.poll() is None:
            client.call("server.info")
            if time.monotonic() > deadline:
                raise Unavailable("timeout", "The upload is taking a while.", "Try again.")
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(WATCH_SECONDS)
        mirror = find_mirror(self._run_id, self._settings.api)
        if self.process.returncode or mirror is None:
            client.call("server.info")
            raise Failed("push_failed", "ClearML's SDK could not send the run.", f"See {self.log}")
        return Push(task_id=self._run_id, clearml_task_id=mirror.task_id, clearml_model_id=mirror.model_id)


def start_tracking(run_id: str, progress: Progress) -> Mirroring | None:
    """Mirror a run if ClearML is configured. Trouble here is a warning: it must not cost the run."""
    try:
        settings = find_settings()
        return Mirroring(run_id, settings, follow=True) if settings else None
    except MlkitError as error:
        progress.warn(f"The run is not sent to ClearML. {error} Then run: mlkit tasks push {run_id}")
        return None


def finish_tracking(mirroring: Mirroring, run_id: str, progress: Progress) -> str | None:
    """The ClearML task's id once it is complete. A CI job ends with its command, and would cut the upload short."""
    progress.note("Sending the rest of the run to ClearML")
    try:
        return mirroring.finish(FINISH_SECONDS).clearml_task_id
    except MlkitError as error:
        progress.warn(f"The run is not all in ClearML yet. {error.message} To be sure of it: mlkit tasks push {run_id}")
        return None


def push_task(request: PushRequest, progress: Progress) -> Push:
    run_id = find_task("local", request.task_id)[1].details.id
    mirroring = Mirroring(run_id, require_settings(), follow=False)
    progress.note(f"Sending {run_id} to ClearML")
    try:
        return mirroring.finish(float("inf"))
    finally:
        mirroring.process.kill()  # during an outage the SDK would go on retrying for hours
        mirroring.process.wait()
