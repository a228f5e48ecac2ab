"""Joins the process group, sends Python objects within it, and explains its failures."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from lora_ops.failures import is_out_of_memory
from lora_ops.rank_info import RankInfo
from mlkit_core.errors import Failed, MlkitError, Unavailable, explain, first_line
from mlkit_core.spelling import flag

T = TypeVar("T")

_LOST_PEER_PHRASES = (
    "connection closed",
    "connection reset",
    "broken pipe",
    "timed out",
    "timeout",
    "remote process exited",
    "communicator was aborted",
)
PATIENCE = timedelta(days=30)
"""A rank waits this long for one that works alone. It still notices at once if that one's process ends."""
_ERROR_KEY = "first error"
_FROM_LEADER = "This error was raised on rank 0."


class _Membership(NamedTuple):
    """Holds what this process needs, besides PyTorch's default group, while it is a rank."""

    store: Store
    patient_group: dist.ProcessGroup


_memberships: list[_Membership] = []
"""This has one entry within `joined`, and none outside it."""


def broadcast(message: Any = None) -> Any:
    """Return the message of rank 0, on every rank, however long that takes to come."""
    box = [message]
    dist.broadcast_object_list(box, src=0, group=_memberships[0].patient_group, device=torch.device("cpu"))
    return box[0]


def dismiss_followers() -> None:
    """Tell the other ranks, from rank 0, that there are no more commands."""
    broadcast(None)


def gather_when_ready(message: T) -> list[T]:
    """Return the messages of all the ranks, waiting as long as any needs for work of its own, such as a download."""
    messages = [message] * dist.get_world_size()
    dist.all_gather_object(messages, message, group=_memberships[0].patient_group)
    return messages


def wait_for_all_ranks() -> None:
    gather_when_ready(None)


def all_gather(message: T) -> list[T]:
    """Return the messages of all the ranks, on every rank."""
    messages = [message] * dist.get_world_size()
    dist.all_gather_object(messages, message)
    return messages


def highest(number: int) -> int:
    """Return the highest of the ranks' numbers, on every rank."""
    tensor = torch.tensor(number)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def store_on_this_machine(path: str) -> Store:
    """Return the store in which ranks meet if all are on this machine. Nothing then listens to the network."""
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return FileStore(path)


@contextmanager
def joined(rank: RankInfo, store: Store) -> Iterator[None]:
    """Be in the process group for the block. If the block fails, the other ranks can read its error in the store.

    Commands go over gloo even between GPUs, because gloo notices a dead peer at once.
    """
    # NCCL starts only when a tensor on a GPU is sent.
    has_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
    try:
        with translating_collective_errors(rank.rank):
            dist.init_process_group(backend, store=store, rank=rank.rank, world_size=rank.world_size)
            _memberships.append(_Membership(store, dist.new_group(backend="gloo", timeout=PATIENCE)))
            yield
            dist.destroy_process_group()
    except BaseException as error:
        _share_error(store, rank.rank, explain(error))
        raise
    finally:
        _memberships.clear()
        # The group still exists only after a failure, when an orderly end of NCCL could wait for ever.
        if dist.is_initialized() and has_gpus:
            abort_group()
        elif dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def translating_collective_errors(rank: int) -> Iterator[None]:
    """Turn an error of gloo or NCCL into one that says whether another rank was lost."""
    try:
        yield
    except RuntimeError as error:
        text = str(error).lower()
        is_collective = isinstance(error, dist.DistError) or "gloo" in text or "nccl" in text
        if is_out_of_memory(error) or not is_collective:
            raise
        if any(phrase in text for phrase in _LOST_PEER_PHRASES):
            lost_touch = rank_died(f"Rank {rank} lost touch with another rank ({first_line(error)[-160:]})")
            raise _shared_error() or lost_touch from error
        on_one_line = " ".join(str(error).split())
        message = f"Communication between the ranks failed on rank {rank}: {on_one_line[-300:]}"
        raise Failed("collective_failed", message, "Run again with NCCL_DEBUG=INFO to see the cause.") from error


def is_leaders_error(error: MlkitError) -> bool:
    """Return whether this rank has the error from rank 0, and has not failed by itself."""
    return _FROM_LEADER in getattr(error, "__notes__", ())


def _share_error(store: Store, rank: int, error: MlkitError) -> None:
    """Leave the error for the other ranks, unless one of them has failed first."""
    if error.code != "rank_died":
        with suppress(RuntimeError):  # The store's machine may have gone.
            store.compare_set(_ERROR_KEY, "", json.dumps([rank, platform.node(), error.pack()]))


def _shared_error() -> MlkitError | None:
    """Return the error that another rank has left, if one has. Rank 0's is the run's own, so it comes unchanged."""
    with suppress(RuntimeError):
        if _memberships and _memberships[0].store.check([_ERROR_KEY]):
            rank, host, packed = json.loads(_memberships[0].store.get(_ERROR_KEY))
            error = MlkitError.unpack(packed)
            if rank != 0:
                return rank_died(f"Rank {rank} failed on {host}: {error.message}")
            error.add_note(_FROM_LEADER)
            return error
    return None


def abort_group() -> None:
    """End the process group without waiting for the other ranks. PyTorch has no public function for this."""
    with suppress(RuntimeError, ValueError, AssertionError):  # The group may be gone already.
        dist.distributed_c10d._abort_process_group()


def rank_died(what: str) -> Unavailable:
    hint = f"Remove the cause, and continue the run with {flag('--resume')}."
    return Unavailable("rank_died", f"{what.rstrip('.')}.", hint)
