"""Links the task of a run that continues an adapter to the task and the model of that adapter."""

from clearml_ops.domain.entities import PARENT_FACT, PARENT_STEP_FACT
from clearml_ops.server.client import Client
from clearml_ops.sources.lookup import find_task
from clearml_ops.sources.model_lookup import find_models
from clearml_ops.sources.server_documents import Document, nested_get
from clearml_ops.tracking.task_lists import set_model
from mlkit_core.errors import NotFound
from mlkit_core.store.runs import Run

PARENT_MODEL_NAME = "parent adapter"


def link_to_parent(client: Client, task: Document, run: Run) -> None:
    """Make the continued adapter the task's input model, and its task the parent, if ClearML has them.

    A task that has a parent already, such as a clone, keeps it.
    """
    reference = run.facts.get(PARENT_FACT)
    if not reference:
        return
    try:
        _, found = find_models("clearml", reference)
        parent_task_id = found.model.task_id if found.model else find_task("clearml", reference)[1].details.id
    except NotFound:  # The parent's run was not tracked.
        return
    model = found.main_model()
    if model and PARENT_STEP_FACT not in run.facts:
        set_model(client, task["id"], "input", PARENT_MODEL_NAME, model.id)
    if parent_task_id and parent_task_id != task["id"] and not nested_get(task, "parent.id"):
        client.call("tasks.edit", task=task["id"], parent=parent_task_id, force=True)


def parent_model_id(client: Client, task_id: str) -> str | None:
    """Return the id of the input model that `link_to_parent` gave the task, if it did."""
    (task,) = client.call("tasks.get_all", id=[task_id], only_fields=["models.input"])["tasks"]
    inputs = nested_get(task, "models.input") or ()
    return next((each["model"] for each in inputs if each["name"] == PARENT_MODEL_NAME), None)
