"""Handles `optimize train`: it completes the request, and decides where the run takes place."""

import os

from clearml_ops.server.settings import is_offline
from lora_ops.launch.detached import already_started, start_detached
from lora_ops.launch.foreground import train_here
from lora_ops.launch.queue import require_room_in_queue
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from lora_ops.launch.settings_sources import with_config_and_plan
from lora_ops.rank_info import torchrun_rank
from lora_ops.training.allocator import ask_for_huge_pages
from mlkit_core.errors import BadInput
from mlkit_core.idempotency import idempotent
from mlkit_core.operation import Silence, flag_name
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag


def train(request: TrainRequest, progress: Progress) -> TrainResult | Silence:
    """Start a run. Under torchrun only rank 0 does that, and the other ranks follow its commands and print nothing."""
    rank_info = torchrun_rank()
    if rank_info and request.detach:
        message = f"torchrun cannot launch a run with {flag('--detach')}."
        raise BadInput("invalid_argument", message, f"Use {flag('--nproc')} with {flag('--detach')}.")

    def start() -> TrainResult:
        return _start(with_config_and_plan(request), progress)

    if not rank_info:
        return start()
    ask_for_huge_pages()
    from lora_ops.launch.torchrun import train_under_torchrun  # This imports torch.

    return train_under_torchrun(request, rank_info, start, progress)


@idempotent(TrainResult)
def _start(request: TrainRequest, progress: Progress) -> TrainResult:
    """Run the request on a ClearML queue, in the background, as a ClearML agent's job, or else in this process."""
    if request.clearml_queue:
        from lora_ops.launch.remote import enqueue_run

        return enqueue_run(request, request.clearml_queue, progress)

    for name in ("docker", "shared_folder"):
        if getattr(request, name):
            message = f"{flag(flag_name(name))} is for a job, so it needs {flag('--clearml-queue')}."
            raise BadInput("invalid_argument", message, "Name a queue, or leave it out to train here.")
    if started := already_started(request):
        return started
    if request.queue:
        require_room_in_queue()
    if request.detach:
        started = start_detached(request)
        progress.warn_all(started.warnings)
        return started

    agent_task_id = os.environ.get("CLEARML_TASK_ID")
    if agent_task_id and request.track and not is_offline():
        from lora_ops.launch.agent_job import train_in_job

        return train_in_job(request, agent_task_id, progress)
    return train_here(request, progress)
