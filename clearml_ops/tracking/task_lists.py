"""Changes a task's lists of models and artifacts, even after the task has ended.

The server's own endpoints for these lists refuse a task that is no longer running. An upload may end later than that,
or be repeated by `tasks push`, and reopening the task would change its status and its times. So the lists of
such a task are edited as a whole.
"""

from typing import Literal

from clearml_ops.domain.entities import ENDED, FROZEN
from clearml_ops.server.client import Client
from clearml_ops.sources.server_documents import Document, nested_get
from mlkit_core.errors import BadInput


def set_model(client: Client, task_id: str, role: Literal["input", "output"], name: str, model_id: str) -> None:
    """Give the task this model, in place of any that it has under the same role and name."""
    models = _list_of_ended_task(client, task_id, f"models.{role}")
    if models is None:
        client.call("tasks.add_or_update_model", task=task_id, name=name, model=model_id, type=role)
        return
    others = [each for each in models if each["name"] != name]
    client.call("tasks.edit", task=task_id, models={role: [*others, {"name": name, "model": model_id}]}, force=True)


def set_artifact(client: Client, task_id: str, artifact: Document) -> None:
    """Give the task this artifact, in place of any with the same key."""
    artifacts = _list_of_ended_task(client, task_id, "execution.artifacts")
    if artifacts is None:
        client.call("tasks.add_or_update_artifacts", task=task_id, artifacts=[artifact], force=True)
        return
    others = [each for each in artifacts if each["key"] != artifact["key"]]
    client.call("tasks.edit", task=task_id, execution={"artifacts": [*others, artifact]}, force=True)


def remove_artifact(client: Client, task_id: str, key: str) -> None:
    """Take an artifact off the task. Its file stays."""
    artifacts = _list_of_ended_task(client, task_id, "execution.artifacts")
    if artifacts is None:
        client.call("tasks.delete_artifacts", task=task_id, artifacts=[{"key": key, "mode": "output"}], force=True)
        return
    others = [each for each in artifacts if each["key"] != key]
    client.call("tasks.edit", task=task_id, execution={"artifacts": others}, force=True)


def _list_of_ended_task(client: Client, task_id: str, field: str) -> list[Document] | None:
    """Return one of the task's lists, or None if the task has not ended. Raise if it may no longer be changed."""
    tasks = client.call("tasks.get_all", id=[task_id], only_fields=["status", field])["tasks"]
    if not tasks or tasks[0]["status"] in FROZEN:
        message = f"The ClearML task {task_id} was published or deleted, so the rest of the run is not sent to it."
        raise BadInput("task_changed", message, "Its record in the local store is whole.")
    if tasks[0]["status"] not in ENDED:
        return None
    return list(nested_get(tasks[0], field) or ())
