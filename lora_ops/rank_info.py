"""Where this process stands among the ranks of a multi-GPU run. No torch."""

import os
from typing import NamedTuple

from mlkit_core.errors import BadInput


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def torchrun_rank() -> RankInfo | None:
    """This process's place, if torchrun started it as one of several."""
    env = os.environ
    if not env.get("MASTER_ADDR") or "RANK" not in env or env.get("WORLD_SIZE", "1") == "1":
        return None
    local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
    return RankInfo(int(env["RANK"]), int(env["WORLD_SIZE"]), *local)


def own_rank(nproc: int) -> RankInfo:
    launched = torchrun_rank()
    if launched and nproc not in (1, launched.local_world_size):
        message = f"--nproc is {nproc}, and torchrun started {launched.local_world_size} processes on this machine."
        raise BadInput("invalid_argument", message, "Under torchrun, pass --nproc 1 or leave it out.")
    return launched or RankInfo(0, nproc, 0, nproc)
