"""Starts the process that mirrors a run, for training and for `tasks push`."""

import importlib.util
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from clearml_ops.server.settings import ServerSettings, find_settings
from mlkit_core.errors import Failed, Misconfigured, MlkitError, Unavailable
from mlkit_core.home import home_folder
from mlkit_core.process import Child
from mlkit_core.progress import Progress
from mlkit_core.store.mirrors import Mirror, find_mirror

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
        self.child = Child(f"{__package__}.mirror", {"run_id": run_id, "follow": follow}, detached=follow, log=self.log)

    def finish(self, seconds: float) -> Mirror:
        """Wait until all is sent. Raises if the server is down or refuses, or time runs out."""
        from clearml_ops.server.client import Client

        client, deadline = Client(self._settings), time.monotonic() + seconds
        while self.child.process.poll() is None:
            client.call("server.info")
            if time.monotonic() > deadline:
                raise Unavailable("timeout", "The upload is taking a while.", "Try again.")
            with suppress(subprocess.TimeoutExpired):
                self.child.process.wait(WATCH_SECONDS)
        mirror = find_mirror(self._run_id, self._settings.api)
        if self.child.process.returncode or mirror is None:
            client.call("server.info")
            raise Failed("push_failed", "ClearML's SDK could not send the run.", f"See {self.log}")
        return mirror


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
        return mirroring.finish(FINISH_SECONDS).task_id
    except MlkitError as error:
        progress.warn(f"The run is not all in ClearML yet. {error.message} To be sure of it: mlkit tasks push {run_id}")
        return None
