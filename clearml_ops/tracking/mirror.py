"""The process that copies a run from the store to ClearML.

The store marks a point as sent only once the server has taken it, so this can be killed and started again at any time.
"""

import json
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path
from typing import Any

from clearml_ops.server.client import Client
from clearml_ops.server.settings import require_settings
from clearml_ops.sources.local import FRAMEWORK, PARAMETER_SECTION, adapter_files, model_metadata
from mlkit_core.errors import Misconfigured, MlkitError
from mlkit_core.locks import named_lock
from mlkit_core.process import Channel
from mlkit_core.store import history, mirrors
from mlkit_core.store.runs import ALIVE, Run, find_run

ROUND_SECONDS = 2
GIVE_UP_SECONDS = 3600
"""How long to keep trying after the run has ended. `tasks push` sends the rest."""
EVENT_BATCH = 2000


def load_sdk() -> Any:
    import clearml
    from clearml.utilities.check_updates import CheckPackageUpdates

    # The SDK's own switch only hides the answer; this stops the request.
    CheckPackageUpdates._package_version_checked = True
    return clearml


class Mirror:
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._client = Client(require_settings())
        self._server = self._client.settings.api
        self._sdk = load_sdk()
        self._task: Any = None

    def sync(self) -> bool:
        """Send what is new, and say whether the run has ended."""
        # The SDK blocks for as long as the server is down, so the quick client looks first.
        self._client.call("server.info")
        with named_lock(f"mirror {self._run_id}"):
            run = find_run(self._run_id)
            known = self._link(run)
            state = json.dumps([run.status, run.finished, run.parameters])
            if state != known.state:
                self._task.mark_started(force=True)
                self._task.set_parameters_as_dict({PARAMETER_SECTION: run.parameters})
            self._send_events()
            if not known.model_id and (files := adapter_files(run)):
                mirrors.update_mirror(run.id, model_id=self._send_adapter(run, files))
            if state != known.state:
                self._send_status(run)
                mirrors.update_mirror(run.id, state=state)
        return run.status not in ALIVE

    def _link(self, run: Run) -> mirrors.Mirror:
        """Find the run's task by the tag that it carries, or create it. A deleted task is sent again in full."""
        tagged = {"tags": [run.id], "only_fields": ["id"], "order_by": ["created"], "search_hidden": True}
        known = mirrors.find_mirror(run.id, self._server)
        if not (known and self._client.call("tasks.get_all_ex", id=[known.task_id], only_fields=["id"])["tasks"]):
            found = self._client.call("tasks.get_all_ex", **tagged)["tasks"]
            known = mirrors.start_mirror(run.id, self._server, found[0]["id"] if found else self._create(run))
        if self._task is None or self._task.id != known.task_id:
            self._task = self._sdk.Task.get_task(task_id=known.task_id)
        return known

    def _create(self, run: Run) -> str:
        task = self._sdk.Task.create(project_name=_long_enough(run.project), task_name=_long_enough(run.name))
        task.set_tags([*run.tags, run.id])
        return str(task.id)

    def _send_events(self) -> None:
        while points := history.metric_points(self._run_id, unsent=EVENT_BATCH):
            # The SDK's logger would store a NaN as 0.
            finite = [point for point in points if point.value is not None]
            scalars = [
                self._event(
                    "training_stats_scalar", p.time, metric=p.metric, variant=p.variant, iter=p.step, value=p.value
                )
                for p in finite
            ]
            notes = [
                self._event(
                    "log", p.time, level="warning", msg=f"{p.metric}/{p.variant} is not finite at step {p.step}"
                )
                for p in points
                if p.value is None
            ]
            self._post(scalars + notes)
            mirrors.mark_points_sent(self._run_id, points)
        while entries := history.log_entries(self._run_id, unsent=EVENT_BATCH):
            self._post([self._event("log", entry.time, level=entry.level, msg=entry.text) for entry in entries])
            mirrors.mark_log_sent(entries)

    def _event(self, kind: str, seconds: float, **fields: Any) -> str:
        return json.dumps({"type": kind, "task": self._task.id, "timestamp": int(seconds * 1000), **fields})

    def _post(self, events: list[str]) -> None:
        """Through the SDK's session rather than its logger, which does not tell when a point has arrived."""
        headers = {"Content-Type": "application/json-lines"}
        response = self._task.session.send_request(
            "events", "add_batch", method="post", headers=headers, data="\n".join(events)
        )
        response.raise_for_status()
        if response.json()["data"].get("errors"):
            raise RuntimeError(f"The server refused events: {response.json()['data'].get('errors_info')}")

    def _send_adapter(self, run: Run, files: list[Path]) -> str:
        configuration = Path(run.output, "adapter_config.json").read_text(encoding="utf-8")
        name, destination = _long_enough(run.name), self._task.get_output_destination(raise_on_error=False)
        model = self._sdk.OutputModel(
            self._task, name=name, framework=FRAMEWORK, tags=run.tags, config_text=configuration
        )
        with tempfile.TemporaryDirectory() as scratch:
            with zipfile.ZipFile(archive := Path(scratch, "adapter.zip"), "w") as packed:
                for path in files:
                    packed.write(path, path.name)
            destination = destination or self._sdk.config.config.get("development.default_output_uri", None)
            uri = model.update_weights(
                str(archive),
                upload_uri=destination or self._client.settings.files,
                auto_delete_file=False,
                async_enable=False,
            )
        if not uri or "failed_uploading" in str(model.url):
            raise RuntimeError("The adapter was not uploaded.")
        for key, value in model_metadata(run).items():
            model.set_metadata(key, str(value), type(value).__name__)
        return str(model.id)

    def _send_status(self, run: Run) -> None:
        if run.status == "completed":
            self._task.mark_completed(ignore_errors=False, force=True)
        elif run.status == "failed":
            self._task.mark_failed(ignore_errors=False, status_reason=run.status_reason, force=True)
        elif run.status == "stopped":
            self._task.mark_stopped(force=True, status_message=run.status_reason)

    def follow(self) -> None:
        while True:
            try:
                if self.sync():
                    return
            except Misconfigured:
                raise
            except Exception:  # whatever went wrong, the store still has every point
                if time.time() - (find_run(self._run_id).finished or time.time()) > GIVE_UP_SECONDS:
                    raise
                traceback.print_exc(limit=1, chain=False)
                time.sleep(4 * ROUND_SECONDS)
            time.sleep(ROUND_SECONDS)


def _long_enough(name: str) -> str:
    """The server refuses names of under three characters."""
    return name.ljust(3, "_")


def main(job: dict[str, Any], channel: Channel) -> None:
    try:
        mirror = Mirror(job["run_id"])
        (mirror.follow if job["follow"] else mirror.sync)()
    except MlkitError as error:
        sys.stderr.write(f"{error}\n")  # into the log, because the trainer may be gone by now
        raise
