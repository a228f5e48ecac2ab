"""`tasks push`."""

from clearml_ops.commands.lookup import find_task
from clearml_ops.commands.requests import PushRequest
from clearml_ops.commands.results import Push
from clearml_ops.server.settings import require_settings
from clearml_ops.tracking.launch import Mirroring
from mlkit_core.progress import Progress


def push_task(request: PushRequest, progress: Progress) -> Push:
    run_id = find_task("local", request.task_id)[1].details.id
    mirroring = Mirroring(run_id, require_settings(), follow=False)
    progress.note(f"Sending {run_id} to ClearML")
    with mirroring.child:  # which stops it: during an outage the SDK would go on retrying for hours
        mirror = mirroring.finish(float("inf"))
    return Push(task_id=run_id, clearml_task_id=mirror.task_id, clearml_model_id=mirror.model_id)
