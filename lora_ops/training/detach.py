"""Starts a run in a process that outlives the terminal."""

import pickle
import subprocess
import sys
from contextlib import ExitStack, suppress

from lora_ops.data.sources import STDIN, locate, spooled
from lora_ops.requests import TrainRequest
from lora_ops.results import TrainResult
from lora_ops.training.job import id_for
from mlkit_core.errors import MlkitError, NotFound
from mlkit_core.store.runs import find_run


def already_started(request: TrainRequest) -> TrainResult | None:
    """The run of an earlier try, whose caller died before it could store the answer."""
    if request.detach and request.request_id:
        with suppress(NotFound):
            run = find_run(id_for(request))
            return TrainResult(task_id=run.id, status=run.status, adapter=run.output)
    return None


def start_detached(request: TrainRequest) -> TrainResult:
    """Return once the child has claimed the run, so that what it refuses is still reported here."""
    with ExitStack() as stack:
        reads_input = STDIN in (request.data, request.eval_data) and locate(STDIN)
        child = subprocess.Popen(
            # -P keeps the working folder's files from shadowing modules.
            [sys.executable, "-P", "-m", "lora_ops.training.background", request.model_dump_json(exclude_unset=True)],
            stdin=stack.enter_context(spooled(sys.stdin.buffer)) if reads_input else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    assert child.stdout is not None
    with child.stdout as pipe:
        answer = pickle.loads(sent) if (sent := pipe.read()) else None
    if isinstance(answer, TrainResult):
        return answer
    child.wait()
    raise answer or MlkitError(
        "detach_failed", "The background process died at once.", "Run without --detach to see why."
    )
