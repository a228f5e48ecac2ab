"""Trains in a background process that outlives the terminal. `start_detached` starts it, and it runs `main`."""

import faulthandler
import os
import sys
import time
from pathlib import Path
from typing import BinaryIO

from lora_ops.data.sources import STDIN, as_list, locate
from lora_ops.launch.foreground import train_here
from lora_ops.launch.job import Job, run_id_for
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from mlkit_core.errors import Failed, MlkitError, NotFound, explain
from mlkit_core.home import home_folder
from mlkit_core.process import Channel, Child
from mlkit_core.progress import LineProgress, Progress
from mlkit_core.spelling import by_front_end, flag
from mlkit_core.store.runs import find_run
from mlkit_core.store.stored_results import KEPT_SECONDS

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def already_started(request: TrainRequest) -> TrainResult | None:
    """Return the run that an earlier try of this request started, if its caller died before storing the result."""
    if not (request.detach and request.request_id):
        return None
    try:
        run = find_run(run_id_for(request))
    except NotFound:
        return None

    recorded_digest = run.facts.get("request")
    if recorded_digest:
        is_same_request = recorded_digest == request.arguments_digest()
    else:
        # The run did not record its arguments, so it counts as this request's only while a retry is still expected.
        is_same_request = time.time() - run.created <= KEPT_SECONDS
    if not is_same_request:
        raise request.id_was_used()
    return TrainResult(task_id=run.id, status=run.status, adapter=run.output)


def start_detached(request: TrainRequest) -> TrainResult:
    """Start the background process and wait until it has claimed the job, so that a refusal reaches the caller."""
    request_json = request.model_dump_json(exclude_unset=True)
    child = Child(__name__, request_json, detached=True, log=Path(os.devnull), piped=_piped_data(request))
    try:
        return TrainResult.model_validate_json(child.result(Progress()))
    except Failed as error:
        if error.code != "process_died":
            raise
        hint = by_front_end(
            command_line=f"Run without {flag('--detach')} to see why.",
            tool="Tell the user, who can see why by running the same training as a command.",
        )
        raise MlkitError("detach_failed", "The background process died at once.", hint) from error


def _piped_data(request: TrainRequest) -> BinaryIO | None:
    """Return standard input, if the run reads data from it."""
    if STDIN not in as_list(request.data) + as_list(request.eval_data):
        return None
    locate(STDIN)  # This raises if nothing is piped in.
    return sys.stdin.buffer


def main(request_json: str, channel: Channel) -> None:
    """Train in the background process. The caller is sent the task's id as soon as the job is claimed."""

    def on_start(job: Job, is_queued: bool) -> None:
        log = home_folder("logs") / f"{job.task_id}.log"
        _redirect_output_to(log)
        status = "queued" if is_queued else "in_progress"
        started = TrainResult(
            task_id=job.task_id, status=status, adapter=str(job.output), log=str(log), warnings=job.warnings
        )
        channel.send(result=started.model_dump_json())

    progress = LineProgress(lambda line: sys.stderr.write(line + "\n"))
    try:
        with progress.handling_signals(), progress.relaying_python_warnings():
            request = TrainRequest.model_validate_json(request_json)
            parent_task_id = os.environ.get("CLEARML_TASK_ID") or None
            result = train_here(request, progress, on_start, parent=parent_task_id)
    except (MlkitError, OSError, MemoryError, KeyboardInterrupt) as error:
        progress.note(str(explain(error)))
        raise
    progress.note(result.model_dump_json())


def _redirect_output_to(log: Path) -> None:
    """Append all that this process prints to `log`, including native code's output and the traceback of a crash."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), _STDOUT_DESCRIPTOR)
        os.dup2(file.fileno(), _STDERR_DESCRIPTOR)
    faulthandler.enable()
