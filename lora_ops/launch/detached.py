"""A run in a process that outlives the terminal."""

import faulthandler
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from lora_ops.data.sources import STDIN, as_list, locate
from lora_ops.launch.foreground import train_here
from lora_ops.launch.job import Job, id_for
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from mlkit_core.errors import Failed, MlkitError, NotFound, explain
from mlkit_core.home import home_folder
from mlkit_core.process import Channel, Child
from mlkit_core.progress import LineProgress, Progress
from mlkit_core.store.runs import find_run
from mlkit_core.store.stored_results import KEPT_SECONDS


def already_started(request: TrainRequest) -> TrainResult | None:
    """The run of an earlier try, whose caller died before it could store the result."""
    if request.detach and request.request_id:
        with suppress(NotFound):
            run = find_run(id_for(request))
            digest = run.facts.get("request")
            if digest != request.arguments_digest() if digest else time.time() - run.created > KEPT_SECONDS:
                raise request.id_was_used()
            return TrainResult(task_id=run.id, status=run.status, adapter=run.output)
    return None


def start_detached(request: TrainRequest) -> TrainResult:
    """Return once the child has claimed the run, so that what it refuses is still reported here."""
    piped = sys.stdin.buffer if STDIN in as_list(request.data) + as_list(request.eval_data) and locate(STDIN) else None
    child = Child(
        __name__, request.model_dump_json(exclude_unset=True), detached=True, log=Path(os.devnull), piped=piped
    )
    try:
        return TrainResult.model_validate_json(child.result(Progress()))
    except Failed as error:
        if error.code != "process_died":
            raise
        hint = "Run without --detach to see why."
        raise MlkitError("detach_failed", "The background process died at once.", hint) from error


def main(request_json: str, channel: Channel) -> None:
    def on_start(job: Job, waits: bool) -> None:
        log = home_folder("logs") / f"{job.task_id}.log"
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        faulthandler.enable()
        status = "queued" if waits else "in_progress"
        started = TrainResult(task_id=job.task_id, status=status, adapter=str(job.output), log=str(log))
        channel.send(result=started.model_dump_json())

    progress = LineProgress(lambda line: sys.stderr.write(line + "\n"))
    try:
        with progress.handling_signals(), progress.relaying_python_warnings():
            request = TrainRequest.model_validate_json(request_json)
            result = train_here(request, progress, on_start, parent=os.environ.get("CLEARML_TASK_ID") or None)
    except (MlkitError, OSError, MemoryError, KeyboardInterrupt) as error:
        progress.note(str(explain(error)))
        raise
    progress.note(result.model_dump_json())
