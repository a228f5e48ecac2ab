"""Declares `tasks clone`. It is here because it joins two packages: one copies the task, and one checks the edits."""

from typing import Any

from clearml_ops.commands.requests import CloneRequest
from clearml_ops.commands.results import TaskInfo
from mlkit_core.operation import Operation, Safety
from mlkit_core.progress import Progress

OPERATIONS: tuple[Operation[Any, Any], ...] = (
    Operation(
        command="tasks clone",
        tool="clone_task",
        description="Copy a ClearML task with other parameters, and enqueue the copy. "
        "For a run of mlkit's, the changes are checked and local data is uploaded, as {optimize train} does.",
        guidance="Copy a ClearML task with the parameters in set changed, and run it on a queue from list_queues. "
        "Give a request_id, so that a retry makes no second copy. Returns the copy.",
        request=CloneRequest,
        result=TaskInfo,
        safety=Safety(read_only=False, destructive=False, idempotent=False, open_world=True),
        toolset="manage",
        handler=f"{__name__}:clone",
        is_heavy=lambda request: bool(request.set),
        positional=("task_id",),
        examples=("4bed24f3 --set lr=1e-3 --clearml-queue gpu",),
    ),
)


def clone(request: CloneRequest, progress: Progress) -> TaskInfo:
    """Copy a task, after checking any changes to a run's settings."""
    from clearml_ops.commands.clone import clone_task
    from lora_ops.launch.edited_settings import check_edits

    return clone_task(request, check_edits, progress)
