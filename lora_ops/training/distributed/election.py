"""Chooses which of the machines that torchrun has started leads the run, and numbers the ranks to match.

torchrun numbers the machines in any order, but only one of them may have the data, or the checkpoint to resume.
"""

import json
import os
from typing import NamedTuple

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from lora_ops.rank_info import RankInfo


class Claim(NamedTuple):
    """Says how well a machine suits as the leader. Claims are compared field by field, and the highest wins."""

    checkpoint_time: float = 0.0
    """This is when the checkpoint that the machine would resume was written."""
    has_data: bool = False
    data_files: int = 0
    """This many of the data's sources are on its disk. A machine that lacks data/train would ask the Hub for it."""
    has_output: bool = False


def torchrun_store(launched: RankInfo) -> Store:
    """Connect to the store in which torchrun's processes meet. Each restart gets keys of its own."""
    store, _, _ = next(rendezvous("env://", launched.rank, launched.world_size))
    return PrefixStore(f"mlkit-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def elect(store: Store, launched: RankInfo, claim: Claim | None) -> RankInfo:
    """Return this process's place once the leader is rank 0. Only the first process of each machine has a claim.

    The ranks are rotated, so those of one machine stay together. Of equal claims, the one with the lowest rank wins.
    """
    store.set(f"claim/{launched.rank}", json.dumps(claim))
    claims = {rank: json.loads(store.get(f"claim/{rank}")) for rank in range(launched.world_size)}
    candidates = [rank for rank in claims if claims[rank] is not None]
    leader = max(candidates, key=lambda rank: claims[rank])
    return launched._replace(rank=(launched.rank - leader) % launched.world_size)
