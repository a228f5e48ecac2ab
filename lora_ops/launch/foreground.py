"""A run in this process: its record in the store, its turn in the queue, and its mirror in ClearML."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from clearml_ops.tracking.launch import finish_tracking, start_tracking
from lora_ops.launch.job import Job, claim_job
from lora_ops.launch.queue import take_slot, wait_for_slot
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from mlkit_core.errors import Failed, Unavailable
from mlkit_core.progress import Progress
from mlkit_core.store.runs import RunRecorder, recording


def train_here(
    request: TrainRequest, progress: Progress, on_start: Callable[[Job, bool], None] | None = None
) -> TrainResult:
    with claim_job(request, progress) as job:
        mirroring = None
        try:
            with _recording(job) as recorder, progress.copying_to(recorder.log), ExitStack() as held:
                waits = request.queue is not None and not take_slot(recorder, request.queue, held)
                if on_start:
                    on_start(job, waits)
                if request.queue and waits:
                    wait_for_slot(recorder, request.queue, held, progress)
                progress.note(f"Task {job.task_id}: training {job.settings.model}")
                mirroring = start_tracking(job.task_id, progress) if job.settings.track else None
                from lora_ops.launch.execute import execute  # imports torch, which takes seconds

                result = execute(job, recorder, progress)
                recorder.complete(result.model_dump_json())
        except (Failed, Unavailable):
            if mirroring:
                finish_tracking(mirroring, job.task_id, progress)
            raise
    result.clearml_task_id = finish_tracking(mirroring, job.task_id, progress) if mirroring else None
    return result


def _recording(job: Job) -> AbstractContextManager[RunRecorder]:
    settings = job.settings
    return recording(
        job.task_id,
        name=settings.name or job.task_id,
        project=settings.project,
        tags=settings.tag,
        output=str(job.output),
        parameters=settings.model_dump(mode="json"),
    )
