"""Finds this process's place among the ranks of a multi-GPU run, without importing torch."""

import os
from typing import NamedTuple

from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @property
    def is_on_first_machine(self) -> bool:
        """Return whether this rank runs on the same machine as rank 0."""
        return self.rank == self.local_rank


def torchrun_rank() -> RankInfo | None:
    """Return this process's place if torchrun started it as one of several, and None otherwise."""
    env = os.environ
    if not env.get("MASTER_ADDR") or "RANK" not in env or env.get("WORLD_SIZE", "1") == "1":
        return None
    return RankInfo(
        rank=int(env["RANK"]),
        world_size=int(env["WORLD_SIZE"]),
        local_rank=int(env.get("LOCAL_RANK", 0)),
        local_world_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
    )


def own_rank(nproc: int) -> RankInfo:
    """Return the place of the process that leads a run: among those that torchrun started, or `nproc` local ones."""
    launched = torchrun_rank()
    if launched is None:
        return RankInfo(rank=0, world_size=nproc, local_rank=0, local_world_size=nproc)
    if nproc not in (1, launched.local_world_size):
        started = launched.local_world_size
        message = f"{flag('--nproc')} is {nproc}, and torchrun started {started} processes on this machine."
        raise BadInput("invalid_argument", message, f"Under torchrun, pass {flag('--nproc', 1)} or leave it out.")
    return launched._replace(rank=0)
