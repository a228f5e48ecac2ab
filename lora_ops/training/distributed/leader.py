"""Rank 0 of a multi-GPU run: it starts the other ranks, and tells how one of them died."""

import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from lora_ops.rank_info import RankInfo, torchrun_rank
from lora_ops.training.distributed.group import abort_group, joined, rank_died
from mlkit_core.errors import MlkitError, Unavailable
from mlkit_core.process import Child
from mlkit_core.progress import Progress

PATIENCE_SECONDS = 5
"""How long a rank that the others have lost touch with may take to exit."""


@contextmanager
def leading(rank: RankInfo, device_type: str) -> Iterator[None]:
    """Be rank 0 of the run, starting the other ranks unless torchrun has."""
    if torchrun_rank():
        with joined(rank, None):
            yield
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlkit-ranks-")))
        store, followers = str(folder / "store"), []
        for number in range(1, rank.world_size):
            argument = {"rank": rank._replace(rank=number, local_rank=number), "store": store}
            followers.append(Child(f"{__package__}.follower", argument, log=folder / f"{number}.log"))
            stack.callback(followers[-1].stop, grace_seconds=0)
        # Joining would wait for half an hour for a rank that has died at its start.
        for number, follower in enumerate(followers, start=1):
            if death := _failure(number, follower):
                raise death
        try:
            with joined(rank, store), _aborting_on_death(followers) if device_type == "cuda" else nullcontext():
                yield
        except Exception as error:
            lost_touch = isinstance(error, MlkitError) and error.code == "rank_died"
            death = _first_death(followers, PATIENCE_SECONDS if lost_touch else 0)
            if death and (lost_touch or not isinstance(error, MlkitError)):
                raise death from error
            raise


def _failure(number: int, follower: Child) -> MlkitError | None:
    """Wait for the rank's next answer."""
    try:
        follower.result(Progress())
    except MlkitError as error:
        code = follower.process.wait()
        return rank_died(
            f"Rank {number} " + (f"was killed by signal {-code}" if code < 0 else f"failed: {error.message}")
        )
    return None


def _first_death(followers: list[Child], patience: float) -> MlkitError | None:
    """Not one that only lost touch with another."""
    with suppress(subprocess.TimeoutExpired):
        followers[0].process.wait(patience)
    codes = {number: follower.process.poll() for number, follower in enumerate(followers, start=1)}
    ended = [(code, number) for number, code in codes.items() if code and code != Unavailable.exit_code]
    return _failure(number := min(ended)[1], followers[number - 1]) if ended else None


@contextmanager
def _aborting_on_death(followers: list[Child]) -> Iterator[None]:
    """NCCL does not notice a dead peer, and would wait for it for half an hour."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if any(follower.process.poll() for follower in followers):
                abort_group()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
