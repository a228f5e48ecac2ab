"""Starts the other ranks from rank 0, and finds out why one of them died."""

import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lora_ops.rank_info import RankInfo, torchrun_rank
from lora_ops.training.distributed.group import (
    abort_group,
    dismiss_followers,
    joined,
    rank_died,
    store_on_this_machine,
    translating_collective_errors,
)
from mlkit_core.errors import MlkitError, Unavailable
from mlkit_core.process import Child
from mlkit_core.progress import Progress

PATIENCE_SECONDS = 5
"""A rank that the others have lost touch with is given this long to exit."""


@contextmanager
def leading(rank: RankInfo, device_type: str) -> Iterator[None]:
    """Be rank 0 of the run, starting and dismissing the other ranks unless they have already met under torchrun."""
    if torchrun_rank():
        with translating_collective_errors(rank.rank):
            yield
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlkit-ranks-")))
        store = str(folder / "store")
        followers: dict[int, Child] = {}
        for number in range(1, rank.world_size):
            argument = {"rank": rank._replace(rank=number, local_rank=number), "store": store}
            followers[number] = Child(f"{__package__}.follower", argument, log=folder / f"{number}.log")
            stack.callback(followers[number].stop, grace_seconds=0)

        # Joining would wait for half an hour for a rank that has died at its start.
        for number, follower in followers.items():
            if failure := _failure_of(number, follower):
                raise failure

        with _blaming_crashed_ranks(followers), joined(rank, store_on_this_machine(store)), ExitStack() as watchers:
            if device_type == "cuda":
                watchers.enter_context(_aborting_on_death(followers))
            yield
            dismiss_followers()


@contextmanager
def _blaming_crashed_ranks(followers: dict[int, Child]) -> Iterator[None]:
    """Raise the error of a rank that has crashed, if the block fails because of that crash."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MlkitError) and error.code != "rank_died":
            raise  # This rank has failed for a reason of its own.
        has_lost_touch = isinstance(error, MlkitError)
        if crash := _first_crash(followers, PATIENCE_SECONDS if has_lost_touch else 0):
            raise crash from error
        raise


def _failure_of(number: int, follower: Child) -> MlkitError | None:
    """Wait for a rank's next answer, and return an error that says how it died if there is none."""
    try:
        follower.result(Progress())
    except MlkitError as error:
        exit_code = follower.process.wait()
        if exit_code < 0:
            return rank_died(f"Rank {number} was killed by signal {-exit_code}")
        return rank_died(f"Rank {number} failed: {error.message}")
    return None


def _first_crash(followers: dict[int, Child], patience: float) -> MlkitError | None:
    """Return the error of a rank that crashed, ignoring ranks that exited because a peer died."""
    with suppress(subprocess.TimeoutExpired):
        followers[1].process.wait(patience)
    exit_codes = {number: follower.process.poll() for number, follower in followers.items()}
    crashes = [(code, number) for number, code in exit_codes.items() if code and code != Unavailable.exit_code]
    if not crashes:
        return None
    # A signal gives a negative code, so a rank that was killed comes first.
    _, number = min(crashes)
    return _failure_of(number, followers[number])


@contextmanager
def _aborting_on_death(followers: dict[int, Child]) -> Iterator[None]:
    """Abort the process group when a rank dies, because NCCL would wait for it for half an hour."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if any(follower.process.poll() for follower in followers.values()):
                abort_group()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
