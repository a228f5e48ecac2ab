"""Rank 0 of a run with --nproc: it starts the other ranks, and tells how one of them died."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from lora_ops.ranks import STORE_VARIABLE, Place, abort_group, joined, launched_place, rank_died
from mlkit_core.errors import MlkitError, Unavailable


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
    return rank_died(f"Rank {rank} was killed by signal {-code}" if code < 0 else f"Rank {rank} failed: {said[-1]}")


@contextmanager
def _aborting_on_death(followers: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    """NCCL does not notice a dead peer, and would wait for it for half an hour."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if any(process.poll() for process in followers):
                abort_group()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
