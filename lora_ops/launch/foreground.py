"""Trains in this process: it records the run, waits for its turn in the queue, and mirrors the run to ClearML."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from clearml_ops.domain.entities import CHECKPOINT
from clearml_ops.tracking.launch import Tracking
from lora_ops.launch.dashboards import Dashboards
from lora_ops.launch.function_flags import function_flags
from lora_ops.launch.job import Job, claim_job
from lora_ops.launch.queue import take_slot, wait_for_slot
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from lora_ops.training.allocator import ask_for_huge_pages
from lora_ops.training.state import has_trained_weights
from mlkit_core.errors import Interrupted, explain
from mlkit_core.files import is_empty
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag, spelled_for_tools
from mlkit_core.store.history import copy_points
from mlkit_core.store.recorder import RunRecorder, recording
from mlkit_core.store.runs import GIVEN_SETTINGS_FACT, StopRequest

if TYPE_CHECKING:
    from clearml_ops.tracking.mirror import Adoption


def train_here(
    request: TrainRequest,
    progress: Progress,
    on_start: Callable[[Job, bool], None] | None = None,
    *,
    adoption: "Adoption | None" = None,
    parent: str | None = None,
) -> TrainResult:
    """Run a training request to its end in this process.

    `on_start` is called once the run is in the store, with the job and whether it has to wait in the queue.
    `adoption` names an existing ClearML task to report to, in place of a new one. `parent` is the id of the ClearML
    task that becomes a new task's parent.
    """
    agent_task_id = adoption.task_id if adoption else None
    with claim_job(request, progress, agent_task_id) as job:
        if adoption and adoption.owns_job:
            job = replace(job, resume_command=_resume_command_of_job(adoption.task_id, job))
        tracking = Tracking(job.task_id, progress, adoption, parent)
        dashboards = Dashboards(job, progress)
        try:
            with _recording(job) as recorder, progress.copying_to(recorder.log), ExitStack() as held_slot:
                _record_origin(request, job, recorder)
                is_queued = request.queue is not None and not take_slot(recorder, request.queue, held_slot)
                if on_start:
                    recorder.is_watched = True
                    on_start(job, is_queued)
                if request.queue and is_queued:
                    wait_for_slot(recorder, request.queue, held_slot, progress, _how_to_go_on(job))
                result = _train(job, recorder, tracking, dashboards, progress)
        finally:
            dashboards.finish()
            clearml_task_id = tracking.finish()
    return result.model_copy(update={"clearml_task_id": clearml_task_id, "warnings": job.warnings})


def _resume_command_of_job(task_id: str, job: Job) -> str:
    """Say how to resume an agent's job. Its Python files are part of its task, so a mended one cannot run there."""
    enqueue_again = f"{command('tasks update')} {task_id} {flag('--clearml-queue', 'NAME')}"
    flags = shlex.join(function_flags(job.settings, with_folders=False))
    if not flags:
        return enqueue_again
    # Only the command line can name a function, so these are commands for an agent too.
    with spelled_for_tools(None):
        output = flag("--output", "run")
        download = f"{command('tasks download')} {task_id} {CHECKPOINT} {flag('--extract')} {output}"
        resume = f"{command('optimize train')} {flag('--resume')} {output} {flags}"
    return f"{enqueue_again}, or for a mended function: {download} && {resume}"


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


def _record_origin(request: TrainRequest, job: Job, recorder: RunRecorder) -> None:
    """Record what the run was given, and the earlier metrics of a run that was copied.

    A retry is recognized by the request's digest.
    """
    if not job.resumed:
        recorder.add_facts({GIVEN_SETTINGS_FACT: job.settings.model_dump(mode="json", exclude_unset=True)})
    if request.request_id:
        recorder.add_facts({"request": request.arguments_digest()})
    if job.copy_of and job.resumed:
        copy_points(job.copy_of, job.task_id, job.resumed.step)


def _train(
    job: Job, recorder: RunRecorder, tracking: Tracking, dashboards: Dashboards, progress: Progress
) -> TrainResult:
    progress.note(f"Task {job.task_id}: training {job.settings.model}")
    ask_for_huge_pages()
    with _cancellable(job, recorder, progress), ExitStack() as while_loading:
        while_loading.enter_context(progress.interrupting())
        from lora_ops.launch.execute import execute  # This imports torch, which takes seconds.

        def on_training() -> None:
            while_loading.close()
            dashboards.start()
            if job.settings.track:
                tracking.start()

        return execute(job, recorder, progress, on_training)


@contextmanager
def _cancellable(job: Job, recorder: RunRecorder, progress: Progress) -> Iterator[None]:
    """Make the work before the first step hear `optimize cancel`, and say how to go on if it does."""
    has_trained = job.resumed is not None and has_trained_weights(job.resumed, job.output)

    def is_cancelled() -> bool:
        request = recorder.stop_request()
        if request == StopRequest.SAVE and has_trained:
            return False  # The model must be loaded before its adapter can be saved.
        return request != StopRequest.NONE

    try:
        with progress.polling(is_cancelled):
            yield
    except (Interrupted, KeyboardInterrupt) as interruption:
        if explain(interruption).code == "stopped" or not is_cancelled():
            raise
        message = f"Stopped before {'it resumed' if job.resumed else 'the first step'}."
        raise Interrupted("cancelled", message, _how_to_go_on(job)) from interruption


def _how_to_go_on(job: Job) -> str:
    """Return the next step for a run that is stopped before it trains."""
    # A run that overwrites another has only that one's files until its own first checkpoint.
    can_resume = job.resumed is not None or is_empty(job.output)
    return f"Continue with: {job.resume_command}" if can_resume else "Start it again."
