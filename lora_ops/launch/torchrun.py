"""Runs `optimize train` in one of the processes that torchrun has started.

All of them meet before any work begins. One machine is chosen to lead, and its first process starts the run as it would
without torchrun. The others follow its commands, however long it works alone, and end with its error if it fails.
"""

import platform
from collections.abc import Callable
from pathlib import Path

from lora_ops.data.sources import as_list, locate
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from lora_ops.launch.settings_sources import with_config_and_plan
from lora_ops.rank_info import RankInfo
from lora_ops.training.distributed.election import Claim, elect, torchrun_store
from lora_ops.training.distributed.follower import follow
from lora_ops.training.distributed.group import dismiss_followers, is_leaders_error, joined
from mlkit_core.errors import MlkitError
from mlkit_core.files import is_empty
from mlkit_core.operation import Silence
from mlkit_core.progress import Progress
from mlkit_core.store.run_file import CHECKPOINT_FILE


def train_under_torchrun(
    request: TrainRequest, launched: RankInfo, start: Callable[[], TrainResult], progress: Progress
) -> TrainResult | Silence:
    """Call `start` if this process leads, and otherwise work for the one that does."""
    completed = _completed_here(request)
    store = torchrun_store(launched)
    rank = elect(store, launched, _claim(completed) if launched.local_rank == 0 else None)
    if rank.rank == 0:
        if rank.world_size > rank.local_world_size:
            progress.note(f"This machine, {platform.node()}, leads the run and writes its files")
        with joined(rank, store):
            result = start()
            dismiss_followers()
        return result

    try:
        # torchrun passes a signal to every rank, but only rank 0 may decide to stop.
        with progress.graceful_stop(), joined(rank, store):
            follow(rank, (completed or request).model)
    except MlkitError as error:
        # The first process of each machine reports the leader's error, and torchrun fails there because of it.
        if rank.local_rank == 0 or not is_leaders_error(error):
            raise
    return Silence()


def _completed_here(request: TrainRequest) -> TrainRequest | None:
    """Return the request with its settings file and its plan, or None if this machine does not have them."""
    try:
        return with_config_and_plan(request)
    except MlkitError:
        return None


def _claim(request: TrainRequest | None) -> Claim:
    if request is None:
        return Claim()
    data_files = sum(Path(source).expanduser().exists() for source in as_list(request.data))
    claim = Claim(has_data=_has_data(request), data_files=data_files)
    if not request.output:
        return claim
    output = Path(request.output).expanduser()
    checkpoint = output / CHECKPOINT_FILE
    checkpoint_time = checkpoint.stat().st_mtime if request.resume and checkpoint.is_file() else 0.0
    return claim._replace(checkpoint_time=checkpoint_time, has_output=output.is_dir() and not is_empty(output))


def _has_data(request: TrainRequest) -> bool:
    try:
        locate(request.data)
    except MlkitError:
        return False
    return True
