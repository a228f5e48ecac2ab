"""`optimize train`."""

import os

from clearml_ops.server.settings import is_offline
from lora_ops.launch.detached import already_started, start_detached
from lora_ops.launch.foreground import train_here
from lora_ops.launch.queue import require_room_in_queue
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from lora_ops.launch.settings_files import with_config_file, with_plan
from lora_ops.rank_info import torchrun_rank
from mlkit_core.errors import BadInput
from mlkit_core.idempotency import idempotent
from mlkit_core.operation import Silence
from mlkit_core.progress import Progress


def train(request: TrainRequest, progress: Progress) -> TrainResult | Silence:
    rank = torchrun_rank()
    if rank and request.detach:
        raise BadInput("invalid_argument", "torchrun cannot launch a run with --detach.", "Use --nproc with --detach.")
    if rank and rank.rank:
        from lora_ops.training.distributed.follower import follow

        with progress.graceful_stop():  # torchrun passes a signal to every rank, and stopping is rank 0's to do
            follow(rank)
        return Silence()
    return _start(with_plan(with_config_file(request)), progress)


@idempotent(TrainResult)
def _start(request: TrainRequest, progress: Progress) -> TrainResult:
    if request.clearml_queue:
        from lora_ops.launch.remote import enqueue_run

        return enqueue_run(request, request.clearml_queue, progress)
    if started := already_started(request):
        return started
    if request.queue:
        require_room_in_queue()
    if request.detach:
        return start_detached(request)
    if (task_id := os.environ.get("CLEARML_TASK_ID")) and request.track and not is_offline():
        from lora_ops.launch.agent_job import train_in_job

        return train_in_job(request, task_id, progress)
    return train_here(request, progress)
