"""`optimize cancel`. The wish is left in the store, where the run looks for it before each step."""

import time

from lora_ops.commands.requests import CancelRequest
from lora_ops.commands.results import CancelResult
from mlkit_core.errors import Unavailable
from mlkit_core.progress import Progress
from mlkit_core.store.runs import ALIVE, find_run, request_stop

POLL_SECONDS = 0.2


def cancel(request: CancelRequest, progress: Progress) -> CancelResult:
    request_stop(find_run(request.task_id).id)
    deadline = time.monotonic() + request.timeout
    while (run := find_run(request.task_id)).status in ALIVE:
        if time.monotonic() >= deadline:
            message = f"{run.id} has been asked to stop, and is still finishing its step."
            raise Unavailable("still_stopping", message, "Run this command again to keep waiting.")
        progress.check_stop()
        time.sleep(POLL_SECONDS)
    return CancelResult(task_id=run.id, status=run.status, step=run.step, reason=run.status_reason or None)
