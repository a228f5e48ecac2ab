"""Joining the process group, and what its failures mean."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lora_ops.failures import is_out_of_memory
from lora_ops.rank_info import RankInfo
from mlkit_core.errors import Failed, Unavailable, first_line

_LOST_PEER = (
    *("connection closed", "connection reset", "broken pipe", "timed out", "timeout"),
    *("remote process exited", "communicator was aborted"),
)


def broadcast(message: Any = None) -> Any:
    """Rank 0's message, on every rank."""
    box = [message]
    dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
    return box[0]


@contextmanager
def joined(rank: RankInfo, store_path: str | None) -> Iterator[None]:
    """Be in the process group. Commands go over gloo even between GPUs, because it notices a dead peer at once."""
    rendezvous = Path(store_path).as_uri() if store_path else "env://"
    if store_path and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all ranks are here, so nothing need listen outside
    has_gpus = torch.cuda.is_available() and dist.is_nccl_available()  # NCCL starts only if a GPU's tensor is sent
    backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
    try:
        with translating_collective_errors(rank.rank):
            dist.init_process_group(backend, rendezvous, rank=rank.rank, world_size=rank.world_size)
            yield
            dist.destroy_process_group()
    finally:
        if dist.is_initialized() and has_gpus:  # after a failure, when an orderly end could wait for ever
            abort_group()
        elif dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def translating_collective_errors(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error).lower()
        if is_out_of_memory(error) or not (isinstance(error, dist.DistError) or "gloo" in text or "nccl" in text):
            raise
        if any(words in text for words in _LOST_PEER):
            raise rank_died(f"Rank {rank} lost touch with another rank ({first_line(error)[-160:]})") from error
        message = f"Communication between the ranks failed on rank {rank}: {' '.join(str(error).split())[-300:]}"
        raise Failed("collective_failed", message, "Run again with NCCL_DEBUG=INFO to see the cause.") from error


def abort_group() -> None:
    with suppress(RuntimeError, ValueError, AssertionError):  # it may be gone already
        dist.distributed_c10d._abort_process_group()


def rank_died(what: str) -> Unavailable:
    return Unavailable("rank_died", f"{what.rstrip('.')}.", "Remove the cause, and continue the run with --resume.")
