"""The processes of a run on several devices: where this one stands, and starting the others. No torch at import."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlkit_core.errors import BadInput, MlkitError, Unavailable, first_line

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
    if (
        not (env.get("MASTER_ADDR") or env.get(STORE_VARIABLE))
        or "RANK" not in env
        or env.get("WORLD_SIZE", "1") == "1"
    ):
        return None
    return Place(
        int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
    )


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
        raise _rank_died(f"Rank {place.rank} lost touch with another rank ({first_line(error)[-160:]})") from error
    finally:
        if dist.is_initialized():  # after a failure, when an orderly end could wait on a GPU for ever
            _abort_group() if has_gpus else dist.destroy_process_group()


def _abort_group() -> None:
    import torch.distributed as dist

    with suppress(RuntimeError, ValueError, AssertionError):  # it may be gone already
        dist.distributed_c10d._abort_process_group()


@contextmanager
def _aborting_on_death(followers: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    """NCCL does not notice a dead peer, and would wait for it for half an hour."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if any(process.poll() for process in followers):
                return _abort_group()
        return None

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def leading(place: Place, device_type: str) -> Iterator[None]:
    """Be rank 0 of the run, starting the other ranks unless torchrun has."""
    if launched_place():
        with joined(place, None):
            yield
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlkit-ranks-")))
        followers = [stack.enter_context(_follower(rank, place, folder)) for rank in range(1, place.ranks)]
        # Joining would wait for half an hour for a rank that has died at its start.
        while not all((folder / f"{rank}.started").exists() for rank in range(1, place.ranks)):
            if death := _first_death(followers, folder):
                raise death
            time.sleep(0.05)
        try:
            watching = _aborting_on_death(followers) if device_type == "cuda" else nullcontext()
            with joined(place, str(folder / "store")), watching:
                yield
        except Exception as error:
            lost_touch = isinstance(error, MlkitError) and error.code == "rank_died"
            death = _first_death(followers, folder, patience=5 * lost_touch)
            if death and (lost_touch or not isinstance(error, MlkitError)):
                raise death from error
            raise


@contextmanager
def _follower(rank: int, place: Place, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    numbers = {"RANK": rank, "WORLD_SIZE": place.ranks, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": place.ranks}
    env = os.environ | {name: str(number) for name, number in numbers.items()} | {STORE_VARIABLE: str(folder / "store")}
    command = [sys.executable, "-P", "-m", "lora_ops.training.follower"]
    with (folder / f"{rank}.log").open("wb") as log:
        # In a session of its own, so that Ctrl-C reaches only rank 0, which ends the run in good order.
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
    with process:
        try:
            yield process
        finally:
            process.kill()


def _first_death(followers: list[subprocess.Popen[bytes]], folder: Path, patience: float = 0) -> MlkitError | None:
    """Not one that only lost touch with another."""
    with suppress(subprocess.TimeoutExpired):
        followers[0].wait(patience)
    ended = [
        (process.returncode, rank)
        for rank, process in enumerate(followers, start=1)
        if process.poll() not in (None, 0, Unavailable.exit_code)
    ]
    if not ended:
        return None
    code, rank = min(ended)
    said = (folder / f"{rank}.log").read_text(errors="replace").strip().splitlines() or ["it gave no reason"]
    return _rank_died(f"Rank {rank} was killed by signal {-code}" if code < 0 else f"Rank {rank} failed: {said[-1]}")


def _rank_died(what: str) -> Unavailable:
    return Unavailable("rank_died", f"{what.rstrip('.')}.", "Remove the cause, and continue the run with --resume.")
