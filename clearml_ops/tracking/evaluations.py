"""Sends an evaluation to the ClearML task of a run that has ended. The task keeps its status."""

from clearml_ops.domain.entities import FROZEN
from clearml_ops.server.client import Client
from clearml_ops.server.settings import require_settings
from clearml_ops.sources.server_documents import RUN_MARK, nested_get
from clearml_ops.tracking.events import EventSender
from clearml_ops.tracking.mirror import Mirror
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.store.evaluations import Evaluation
from mlkit_core.store.runs import Run


def send_stored_evaluation(run: Run) -> None:
    """Send the points and the log entries that were added to a run in the local store, if it is mirrored."""
    if run.clearml_id:
        Mirror(run.id, Client(require_settings())).send_additions()


def send_to_task_of(run_id: str, evaluation: Evaluation) -> str:
    """Send an evaluation for a run that only ClearML knows, such as an agent's. Return the id of its task."""
    client = Client(require_settings())
    fields = ["id", "status", "runtime", "last_iteration"]
    tagged = client.call("tasks.get_all_ex", tags=[run_id], only_fields=fields, search_hidden=True)["tasks"]
    # A clone has the run's tag too, but not its mark.
    task = next((each for each in tagged if nested_get(each, f"runtime.{RUN_MARK}") == run_id), None)
    if task is None:
        message = f"ClearML has no task for the run {run_id}, which trained the adapter."
        raise NotFound("task_not_found", message, "It may have been reset or deleted.")
    if task["status"] in FROZEN:
        message = f"The ClearML task {task['id']} is {task['status']}, so it takes no more figures."
        raise BadInput("task_changed", message, "Evaluate an adapter before you publish its task.")
    events = EventSender(client, task["id"])
    events.send_values(task.get("last_iteration") or 0, evaluation.points)
    events.send_message(evaluation.description)
    return str(task["id"])
