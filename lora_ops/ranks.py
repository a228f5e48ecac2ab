"""The processes of a run on several devices: where this one stands, and joining the others. No torch at import."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlkit_core.errors import BadInput, Unavailable, first_line

STORE_VARIABLE = "MLKIT_RANK_STORE"
_LOST_PEER = ("gloo", "nccl", "connection closed", "connection reset", "broken pipe")


class Place(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def launched_place() -> Place | None:
    """This process's place, if torchrun or rank 0 started it as one of several."""
    env = os.environ
    has_meeting_place = env.get("MASTER_ADDR") or env.get(STORE_VARIABLE)
    if not has_meeting_place or "RANK" not in env or env.get("WORLD_SIZE", "1") == "1":
        return None
    local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
    return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), *local)


def own_place(nproc: int) -> Place:
    launched = launched_place()
    if launched and nproc not in (1, launched.local_ranks):
        message = f"--nproc is {nproc}, and torchrun started {launched.local_ranks} processes on this machine."
        raise BadInput("invalid_argument", message, "Under torchrun, pass --nproc 1 or leave it out.")
    return launched or Place(0, nproc, 0, nproc)


def broadcast(message: Any = None) -> Any:
    """Rank 0's message, on every rank."""
    import torch

    box = [message]
    torch.distributed.broadcast_object_list(box, src=0, device=torch.device("cpu"))
    return box[0]


@contextmanager
def joined(place: Place, store_path: str | None) -> Iterator[None]:
    """Be in the process group. Orders go over gloo even between GPUs, because it notices a dead peer at once."""
    import torch
    import torch.distributed as dist

    meeting = Path(store_path).as_uri() if store_path else "env://"
    if store_path and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all ranks are here, so nothing need listen outside
    has_gpus = torch.cuda.is_available() and dist.is_nccl_available()  # NCCL starts only if a GPU's tensor is sent
    backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
    try:
        dist.init_process_group(backend, meeting, rank=place.rank, world_size=place.ranks)
        yield
        dist.destroy_process_group()
    except RuntimeError as error:
        if not any(words in str(error).lower() for words in _LOST_PEER):
            raise
        raise rank_died(f"Rank {place.rank} lost touch with another rank ({first_line(error)[-160:]})") from error
    finally:
        if dist.is_initialized() and has_gpus:  # after a failure, when an orderly end could wait for ever
            abort_group()
        elif dist.is_initialized():
            dist.destroy_process_group()


def abort_group() -> None:
    import torch.distributed as dist

    with suppress(RuntimeError, ValueError, AssertionError):  # it may be gone already
        dist.distributed_c10d._abort_process_group()


def rank_died(what: str) -> Unavailable:
    return Unavailable("rank_died", f"{what.rstrip('.')}.", "Remove the cause, and continue the run with --resume.")
