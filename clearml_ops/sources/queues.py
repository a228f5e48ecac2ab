"""Lists a ClearML server's queues, and puts a task into one."""

import shlex
from typing import Any

from clearml_ops.domain.entities import Queue, Waiting
from clearml_ops.server.client import Client
from mlkit_core.errors import BadInput, NotFound, Unavailable
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag

_CAN_BE_ENQUEUED = ("created", "stopped", "failed", "queued")
_WAITING_FOR_A_POD = "k8s pending scheduler"
"""ClearML's Kubernetes agent gives this reason when it has made a task's pod, and moves the task to its own queue."""


def list_queues(client: Client) -> list[Queue]:
    """Return every queue, sorted by name, with its workers and its waiting tasks."""
    queues = client.call("queues.get_all_ex", only_fields=["name", "entries.task.name"], order_by=["name"])["queues"]
    workers = client.call("workers.get_all")["workers"]
    return [_queue(document, workers) for document in queues]


def _queue(document: dict[str, Any], workers: list[dict[str, Any]]) -> Queue:
    listeners = []
    for worker in workers:
        queue_ids = [queue["id"] for queue in worker.get("queues") or ()]
        if document["id"] in queue_ids:
            listeners.append(worker["id"])
    tasks = [entry["task"] for entry in document.get("entries") or () if entry.get("task")]
    waiting = [Waiting(id=task["id"], name=task.get("name", "")) for task in tasks]
    return Queue(id=document["id"], name=document["name"], workers=listeners, waiting=waiting)


def find_queue(client: Client, name: str, progress: Progress) -> Queue:
    """Return the queue with this name or id, and warn if no worker listens to it.

    Always look a queue up before enqueuing, because the server would create a new queue for a mistyped name.
    """
    queues = list_queues(client)
    queue = next((each for each in queues if name in (each.name, each.id)), None)
    if not queue:
        hint = f"Choose from {', '.join(each.name for each in queues)}." if queues else "Create one in the web app."
        raise NotFound("queue_not_found", f"ClearML has no queue {name}.", hint)
    if not queue.workers:
        start_worker = f"clearml-agent daemon --queue {shlex.quote(queue.name)}"
        progress.warn(f"No worker listens to {queue.name}, so the task will wait. Start one with: {start_worker}")
    return queue


def enqueue(client: Client, task_id: str, queue: Queue, only_a_draft: bool = False) -> str:
    """Put a task into a queue, and return its status afterwards.

    A task that is running, waits for its pod or is already in that queue is left alone, so this is safe to repeat.
    With `only_a_draft`, so is any task that has been enqueued before.
    """
    fields = ["status", "status_reason", "status_message", "execution.queue.name"]
    (task,) = client.call("tasks.get_all_ex", id=[task_id], only_fields=fields)["tasks"]
    status = str(task["status"])
    if only_a_draft and status != "created":
        return status
    if status == "in_progress":
        if task.get("status_message") == "stopping":
            message = f"The task {task_id} is still stopping."
            raise Unavailable("still_stopping", message, "Try again once it has stopped.")
        return status
    if status == "queued" and task["execution"]["queue"]["id"] == queue.id:
        return status
    if status == "queued" and task.get("status_reason") == _WAITING_FOR_A_POD:
        return status
    if status not in _CAN_BE_ENQUEUED:
        message = f"The task {task_id} is {status}, so it cannot be enqueued."
        clone = f"{command('tasks clone')} {task_id} {flag('--clearml-queue', shlex.quote(queue.name))}"
        raise BadInput("task_finished", message, f"Run a copy with: {clone}")
    client.call_once("tasks.enqueue", task=task_id, queue=queue.id)
    return "queued"
