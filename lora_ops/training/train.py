"""`optimize train`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from clearml_ops.tracking.launch import finish_tracking, start_tracking
from lora_ops.ranks import launched_place
from lora_ops.requests import TrainRequest
from lora_ops.results import TrainResult
from lora_ops.training.detach import already_started, start_detached
from lora_ops.training.job import Job, claim_job
from lora_ops.training.queueing import require_room_in_queue, take_place, wait_for_place
from lora_ops.training.settings import with_config_file, with_plan
from mlkit_core.errors import BadInput, Failed, Unavailable
from mlkit_core.operation import Silence
from mlkit_core.progress import Progress
from mlkit_core.retries import once
from mlkit_core.store.runs import RunRecorder, recording


def train(request: TrainRequest, progress: Progress) -> TrainResult | Silence:
    place = launched_place()
    if place and request.detach:
        raise BadInput("invalid_argument", "torchrun cannot launch a run with --detach.", "Use --nproc with --detach.")
    if place and place.rank:
        from lora_ops.training.follower import follow

        with progress.graceful_stop():  # torchrun passes a signal to every rank, and stopping is rank 0's to do
            follow(place)
        return Silence()
    return _start(with_plan(with_config_file(request)), progress)


@once(TrainResult)
def _start(request: TrainRequest, progress: Progress) -> TrainResult:
    if started := already_started(request):
        return started
    if request.queue:
        require_room_in_queue()
    return start_detached(request) if request.detach else train_here(request, progress)


def train_here(
    request: TrainRequest, progress: Progress, on_start: Callable[[Job, bool], None] | None = None
) -> TrainResult:
    with claim_job(request, progress) as job:
        mirroring = None
        try:
            with _recording(job) as recorder, progress.copying_to(recorder.log), ExitStack() as held:
                waits = request.queue is not None and not take_place(recorder, request.queue, held)
                if on_start:
                    on_start(job, waits)
                if request.queue and waits:
                    wait_for_place(recorder, request.queue, held, progress)
                progress.note(f"Task {job.task_id}: training {job.settings.model}")
                mirroring = start_tracking(job.task_id, progress) if job.settings.track else None
                result = _run(job, recorder, progress)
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


def _run(job: Job, recorder: RunRecorder, progress: Progress) -> TrainResult:
    from lora_ops.loading.hardware import choose_hardware, explaining_exhaustion, sharing_cores

    # Before peft is imported: that imports Triton, which must know by then whether to interpret.
    hardware = choose_hardware(job.settings, job.place)
    from lora_ops.training.run import TrainingRun

    with explaining_exhaustion(), sharing_cores(job.place):
        return TrainingRun(job, hardware, recorder, progress).execute()
