"""The process that `detach.py` starts. Its standard output carries one pickle: the started run, or the refusal."""

import faulthandler
import os
import pickle
import sys
import traceback
from contextlib import suppress

from lora_ops.requests import TrainRequest
from lora_ops.results import TrainResult
from lora_ops.training.job import Job
from lora_ops.training.train import train_here
from mlkit_core.errors import MlkitError, explain
from mlkit_core.home import home_folder
from mlkit_core.progress import LineProgress


def main(request_json: str) -> int:
    parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def answer(message: TrainResult | MlkitError) -> None:
        with suppress(BrokenPipeError), parent:  # the run goes on without its caller
            pickle.dump(message, parent)

    def on_start(job: Job, waits: bool) -> None:
        log = home_folder("logs") / f"{job.task_id}.log"
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        faulthandler.enable()
        answer(
            TrainResult(
                task_id=job.task_id, status="queued" if waits else "in_progress", adapter=str(job.output), log=str(log)
            )
        )

    progress = LineProgress(lambda line: sys.stderr.write(line + "\n"))
    try:
        with progress.handling_signals():
            progress.note(
                train_here(TrainRequest.model_validate_json(request_json), progress, on_start).model_dump_json()
            )
    except (Exception, KeyboardInterrupt) as raised:  # noqa: BLE001 - the last stop
        error = explain(raised)
        progress.note(traceback.format_exc() if error.code == "internal_error" else str(error))
        if not parent.closed:
            answer(error)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
