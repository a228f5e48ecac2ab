"""Copies a run from the local store to its ClearML task, and never overrules what a person did there.

Three records meet here. The `run` is in the local store, the `task` is the server's document, and the `link` is the
store's note of which task mirrors the run, and of the status that mlkit last gave that task.

If the task has any other status, a person set it. That status is kept, and an Abort or a Reset stops the run. Such a
task is taken up again only by a new attempt (a resumed run) or by `tasks push`, both of which a person starts.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clearml_ops.domain.entities import FROZEN, PARAMETER_SECTION, SAVE_TAG
from clearml_ops.server.client import Client
from clearml_ops.sources.local import adapter_files, speed_fields
from clearml_ops.sources.server_documents import RUN_MARK, STATUS_MARK, Document, nested_get
from clearml_ops.tracking import uploads
from clearml_ops.tracking.events import EventSender
from clearml_ops.tracking.facts import machine_load
from clearml_ops.tracking.lineage import link_to_parent
from clearml_ops.tracking.script import upload_package
from clearml_ops.tracking.tasks import create_task, send_parameters
from mlkit_core.errors import BadInput, MlkitError
from mlkit_core.locks import named_lock
from mlkit_core.outputs.checkpoint_adapters import checkpoint_adapters
from mlkit_core.spelling import command
from mlkit_core.store import mirrors
from mlkit_core.store.evaluations import METHODS_FACT
from mlkit_core.store.mirrors import Link
from mlkit_core.store.run_file import BEST_FILE, CHECKPOINT_FILE
from mlkit_core.store.runs import ALIVE, GIVEN_SETTINGS_FACT, Run, StopRequest, find_run, is_run_id, request_stop

HEARTBEAT_SECONDS = 15
ABORT_SECONDS = 600
"""After an Abort, an agent is asked to wait this long for the step to end and its checkpoint to be uploaded."""
_FIELDS = [
    *uploads.TASK_FIELDS,
    "status",
    "status_reason",
    "status_message",
    "runtime",
    "last_worker",
    "tags",
    "parent.id",
]
_LOCAL_FACTS = ("request", METHODS_FACT, GIVEN_SETTINGS_FACT)
_WATCHDOG_REASON = "non-responsive"
"""A task's status reason contains this if the server stopped the task because it heard nothing from it."""


@dataclass(frozen=True)
class Adoption:
    """Says that a run is part of an agent's job, and so reports to the job's task instead of creating one."""

    task_id: str
    owns_job: bool
    """This is false inside someone's own script, which goes on after the run has ended."""
    agent_has_log: bool
    """This is true if the agent already sends the run's output to the task."""
    section: str
    """The run's parameters go into this section, so that a script's own stay as they are."""


@dataclass
class Mirror:
    """Brings one run's ClearML task up to date, each time that `sync` is called."""

    run_id: str
    client: Client
    is_push: bool = False
    """This is true for `tasks push`, which may send the run again after its task was reset or deleted."""
    adoption: Adoption | None = None
    parent: str | None = None
    """A task that the mirror creates gets the task with this id as its parent."""
    _last_heartbeat: float = -HEARTBEAT_SECONDS
    _sent_checkpoint: tuple[int, int] | None = None
    _has_sent_package: bool = False
    _intervention: str = ""

    @property
    def _owns_job(self) -> bool:
        """Return whether the run is the whole of an agent's job."""
        return self.adoption is not None and self.adoption.owns_job

    @property
    def _decides_status(self) -> bool:
        """Return whether the task's status follows the run's. In someone's script, it follows the script's."""
        return self.adoption is None or self.adoption.owns_job

    def sync(self) -> str:
        """Send what is new. Return a sentence if a person has changed the task's status, or else an empty string.

        Raise `task_changed` if the task can take no more of the run.
        """
        with named_lock(f"mirror {self.run_id}"):
            run = find_run(self.run_id)
            link, task = self._linked_task(run)
            if task["status"] in FROZEN and _is_fully_sent(run, link):
                return ""
            completed_before_this_attempt = task["status"] == "completed" and link.attempt != run.attempt
            if task["status"] in FROZEN or completed_before_this_attempt:
                raise _task_changed(task["id"], f"is {task['status']}", "Its record in the local store is whole.")

            link = self._start_attempt(run, link, task)
            is_aborted = run.status in ALIVE and _was_asked_to_stop(task, link, run)
            if is_aborted:
                request_stop(run.id)
            self._pass_on_request_to_save(run, task)
            link = self._send_progress(run, link, task)
            try:
                link = self._send_files(run, link, task)
            except MlkitError:
                # A local run has ended even if its upload fails. A job has not, because its adapter is nowhere else.
                if not self.adoption:
                    self._finish(run, link, task)
                raise
            self._finish(run, link, task)

        was_ended_by_person = _person_set_status(task, link, run) and task["status"] != "in_progress"
        if is_aborted or was_ended_by_person:
            action = "aborted" if task["status"] in ("stopped", "in_progress") else f"marked as {task['status']}"
            self._intervention = f"Someone {action} the ClearML task {task['id']}."
        return self._intervention

    def send_additions(self) -> None:
        """Send the points and log entries that a run has gained since it ended, and change nothing else of its task."""
        with named_lock(f"mirror {self.run_id}"):
            run = find_run(self.run_id)
            _, task = self._linked_task(run)
            if task["status"] in FROZEN:
                raise _task_changed(task["id"], f"is {task['status']}", "Its record in the local store is whole.")
            events = EventSender(self.client, task["id"])
            events.send_points(run.id)
            events.send_log(run.id)

    def _linked_task(self, run: Run) -> tuple[Link, Document]:
        """Return the run's link and its task, first linking the run to a task if it has no usable one."""
        link = self._adopt_job_task(run, mirrors.find_link(run.id))
        if link is None:
            return self._link_to(run, self._find_or_create_task(run))

        task = self._read_task(link.task_id)
        if task is None:
            self._require_may_send_again(run, link, "was deleted")
            return self._link_to(run, self._find_or_create_task(run))
        if _was_taken_over(task, link, run):
            self._require_may_send_again(run, link, "is now another run's")
            return self._link_to(run, self._find_or_create_task(run))

        was_reset = task["status"] == "created" and link.status is not None
        if was_reset:
            if not self._may_send_again(run, link):
                request_stop(run.id)
                raise _task_changed(link.task_id, "was reset", _push_hint(run))
            return self._link_to(run, task)
        return link, task

    def _adopt_job_task(self, run: Run, link: Link | None) -> Link | None:
        """Link a run in an agent's job to the job's task, once for each attempt. Return the run's link."""
        adoption = self.adoption
        if adoption is None:
            return link
        if link and link.task_id == adoption.task_id and link.attempt == run.attempt:
            return link
        if adoption.owns_job or self._claim(run, adoption.task_id):
            return mirrors.start_link(run.id, self.client.settings.api, adoption.task_id)
        # Another of the script's runs has the task, so this one gets a child task.
        self.parent = adoption.task_id
        self.adoption = None
        return link

    def _claim(self, run: Run, task_id: str) -> bool:
        """Mark a script's task as this run's, and return True, unless it is gone or another run has marked it."""
        with named_lock(f"claim {task_id}"):
            task = self._read_task(task_id)
            if task is None or _marked_run_id(task) not in (None, run.id):
                return False
            self._write_runtime(run, task)
            return True

    def _may_send_again(self, run: Run, link: Link) -> bool:
        """Return whether a person has asked for the run to be sent anew, by pushing it or by resuming it."""
        is_new_attempt = link.attempt != run.attempt
        return self.adoption is None and (self.is_push or is_new_attempt)

    def _require_may_send_again(self, run: Run, link: Link, what_happened: str) -> None:
        if not self._may_send_again(run, link):
            raise _task_changed(link.task_id, what_happened, _push_hint(run))

    def _link_to(self, run: Run, task: Document) -> tuple[Link, Document]:
        """Link the run to a task, which marks all of its points and its log as unsent."""
        return mirrors.start_link(run.id, self.client.settings.api, task["id"]), task

    def _read_task(self, task_id: str) -> Document | None:
        tasks = self.client.call("tasks.get_all_ex", id=[task_id], only_fields=_FIELDS)["tasks"]
        return tasks[0] if tasks else None

    def _find_or_create_task(self, run: Run) -> Document:
        """Return a task for the run. Another store, or a try whose answer was lost, may have made one already."""
        tagged: list[Document] = self.client.call(
            "tasks.get_all_ex", tags=[run.id], only_fields=_FIELDS, search_hidden=True
        )["tasks"]
        for candidate in tagged:
            # A clone has the run's tag too, but not its mark.
            if _marked_run_id(candidate) == run.id and not _is_with_an_agent(candidate):
                return candidate

        fields: dict[str, Any] = {"runtime": {RUN_MARK: run.id}}
        if self.parent:
            fields["parent"] = self.parent
        task_id = create_task(
            self.client,
            name=run.name,
            project=run.project,
            tags=[*run.tags, run.id],
            parameters=run.parameters,
            facts=run.facts,
            **fields,
        )
        task = self._read_task(task_id)
        assert task is not None
        return task

    def _start_attempt(self, run: Run, link: Link, task: Document) -> Link:
        """Mark the task as running when an attempt begins, or after the server's watchdog has stopped it."""
        if link.attempt == run.attempt and not _was_stopped_by_watchdog(task, link):
            return link
        if task["status"] != "in_progress":
            self.client.call("tasks.started", task=task["id"], force=True)
            task.update(status="in_progress", status_message="")
        tags = task.get("tags", ())
        if run.id not in tags:
            # A clone is tagged with its original's run.
            other_run_ids = [tag for tag in tags if is_run_id(tag)]
            self.client.call("tasks.update_tags", ids=[task["id"]], add_tags=[run.id], remove_tags=other_run_ids)
        self._write_runtime(run, task)
        link_to_parent(self.client, task, run)
        return mirrors.save_link(run.id, link._replace(status="in_progress", attempt=run.attempt))

    def _pass_on_request_to_save(self, run: Run, task: Document) -> None:
        """Make the run end and save if its task has the tag for that. The tag is removed, or a clone would get it."""
        if SAVE_TAG in task.get("tags", ()):
            request_stop(run.id, StopRequest.SAVE)
            self.client.call("tasks.update_tags", ids=[task["id"]], remove_tags=[SAVE_TAG])

    def _send_progress(self, run: Run, link: Link, task: Document) -> Link:
        """Send changed parameters, new points and new log lines, and a heartbeat if one is due."""
        sent_parameters = json.loads(link.state) if link.state else None
        # The server takes no parameters for a task that someone has ended.
        if sent_parameters != run.parameters and task["status"] == "in_progress":
            section = self.adoption.section if self.adoption else PARAMETER_SECTION
            send_parameters(self.client, task["id"], run.parameters, section)
            link = mirrors.save_link(run.id, link._replace(state=json.dumps(run.parameters)))

        events = EventSender(self.client, task["id"])
        events.send_points(run.id)
        if not (self.adoption and self.adoption.agent_has_log):
            events.send_log(run.id)

        is_heartbeat_due = time.monotonic() - self._last_heartbeat >= HEARTBEAT_SECONDS
        if run.status in ALIVE and is_heartbeat_due:
            self.client.call("tasks.ping", task=task["id"])
            self._write_runtime(run, task)
            events.send_values(run.step, machine_load())
            self._last_heartbeat = time.monotonic()
        return link

    def _send_files(self, run: Run, link: Link, task: Document) -> Link:
        """Upload the finished adapter or a job's newest checkpoint, and the copy of mlkit that an agent would need."""
        if files := adapter_files(run):
            if not (link.model_id and self._server_has_model(link.model_id)):
                if self._owns_job:
                    uploads.send_kept_checkpoints(self.client, task, run)
                model_id = uploads.send_adapter(self.client, task, run, files)
                link = mirrors.save_link(run.id, link._replace(model_id=model_id))
            uploads.drop_checkpoint(self.client, task)
        elif self._owns_job:
            self._send_new_checkpoint(run, task)
        if not self.adoption and not self._has_sent_package:
            upload_package(self.client)
            self._has_sent_package = True
        return link

    def _send_new_checkpoint(self, run: Run, task: Document) -> None:
        """Upload what the job would resume from. Once the run has stopped, its checkpoints' adapters go with that."""
        output = Path(run.output)
        checkpoint = output / CHECKPOINT_FILE
        if not checkpoint.exists():
            return
        files = [checkpoint, output / BEST_FILE]
        if run.status not in ALIVE:
            for adapter in checkpoint_adapters(output, run.id):
                files += adapter.files()
        # The best weights alone may change at every validation, and are worth sending only with a checkpoint.
        version = (checkpoint.stat().st_mtime_ns, len(files))
        if version == self._sent_checkpoint:
            return
        try:
            uploads.send_checkpoint(self.client, task, output, files)
        except MlkitError as error:
            error.message = f"The job's latest checkpoint was not uploaded. {error.message}"
            raise
        self._sent_checkpoint = version

    def _server_has_model(self, model_id: str) -> bool:
        return bool(self.client.call("models.get_all_ex", id=[model_id], only_fields=["id"])["models"])

    def _finish(self, run: Run, link: Link, task: Document) -> None:
        """Give the task the status of a run that has ended, unless a person has given it another. Refresh `task`."""
        if run.status in ALIVE or link.status == run.status:
            return
        if run.status == "completed":
            EventSender(self.client, task["id"]).send_outcome(run)
        task.update(self._read_task(task["id"]) or {})  # Someone may have changed the task during the upload.
        if task["status"] in FROZEN:
            return
        if task["status"] in ("created", "queued"):
            raise _task_changed(task["id"], "was reset", _push_hint(run))
        self._write_runtime(run, task)
        if _person_set_status(task, link, run):
            return
        if task["status"] != run.status and self._decides_status:
            self.client.call(f"tasks.{run.status}", task=task["id"], status_reason=run.status_reason, force=True)
        mirrors.save_link(run.id, link._replace(status=run.status))

    def _write_runtime(self, run: Run, task: Document) -> None:
        """Write the run's facts, its progress and mlkit's marks into the task's runtime properties."""
        runtime = dict(task.get("runtime") or {})
        runtime |= {name: value for name, value in run.facts.items() if name not in _LOCAL_FACTS}
        runtime["total_steps"] = run.total_steps
        runtime["progress"] = 100 * run.step // (run.total_steps or 1)
        runtime |= speed_fields(run)
        runtime[RUN_MARK] = run.id
        if self._decides_status:
            runtime[STATUS_MARK] = task["status"] if task["status"] in ("failed", "stopped") else run.status
        if self._owns_job:
            runtime |= _abort_grace_properties()
        task["runtime"] = {key: value for key, value in runtime.items() if value is not None}
        self.client.call("tasks.edit", task=task["id"], runtime=task["runtime"], force=True)


def _abort_grace_properties() -> dict[str, int]:
    """Return the runtime properties that make an agent wait after an Abort, instead of killing the job at once.

    The names are private to ClearML. Its SDK writes them in `Task.register_abort_callback`.
    """
    return {"_abort_callback_timeout": ABORT_SECONDS, "_abort_poll_freq": 2}


def _marked_run_id(task: Document) -> str | None:
    """Return the id of the run that has marked the task as its own, if one has."""
    return nested_get(task, f"runtime.{RUN_MARK}") or None


def _is_fully_sent(run: Run, link: Link) -> bool:
    """Return whether the server has the status of the run's latest attempt, and its adapter if it has one."""
    if link.status != run.status or link.attempt != run.attempt:
        return False
    return bool(link.model_id) or not adapter_files(run)


def _person_set_status(task: Document, link: Link, run: Run) -> bool:
    """Return whether the task has a status that is neither the one that mlkit gave it nor the run's."""
    return task["status"] not in (link.status, run.status)


def _was_asked_to_stop(task: Document, link: Link, run: Run) -> bool:
    """Return whether a person has ended the task. An aborted job's task stays in progress, and says "stopping"."""
    return _person_set_status(task, link, run) or task.get("status_message") == "stopping"


def _was_stopped_by_watchdog(task: Document, link: Link) -> bool:
    if task["status"] != "stopped" or link.status != "in_progress":
        return False
    return _WATCHDOG_REASON in task.get("status_reason", "")


def _is_with_an_agent(task: Document) -> bool:
    """Return whether the task waits in a queue, or is being run by a worker."""
    is_on_a_worker = task["status"] == "in_progress" and bool(task.get("last_worker"))
    return task["status"] == "queued" or is_on_a_worker


def _was_taken_over(task: Document, link: Link, run: Run) -> bool:
    """Return whether someone has enqueued the task, or another run has used it, since this run did."""
    if link.status is None:  # The run has not used the task yet.
        return False
    if task["status"] == "queued":
        return True
    run_had_ended = nested_get(task, f"runtime.{STATUS_MARK}") not in (None, *ALIVE)
    if run_had_ended and _is_with_an_agent(task):
        return True
    if marked_run_id := _marked_run_id(task):
        return marked_run_id != run.id
    # A Reset has cleared the mark. The task is another run's if a worker has run it.
    return bool(task.get("last_worker"))


def _task_changed(task_id: str, what_happened: str, hint: str) -> BadInput:
    message = f"The ClearML task {task_id} {what_happened}, so the rest of the run is not sent to it."
    return BadInput("task_changed", message, hint)


def _push_hint(run: Run) -> str:
    return f"To send the run again: {command('tasks push')} {run.id}"
