"""How much is worked on at once: enough to keep the products efficient, and no more."""

from dataclasses import dataclass
from typing import Any

SHORTEST_SHARED = 8
"""A shorter prefix saves less than its rows' masked attention costs."""


@dataclass(frozen=True, kw_only=True)
class Tiling:
    mlp_tokens: int
    head_tokens: int
    head_vocabulary: int
    micro_batch_tokens: int

    @property
    def efficient_tokens(self) -> int:
        """Below this, a smaller micro-batch costs more time than recomputing does."""
        return self.micro_batch_tokens // 4


CPU_TILING = Tiling(mlp_tokens=512, head_tokens=512, head_vocabulary=2048, micro_batch_tokens=1024)
GPU_TILING = Tiling(mlp_tokens=4096, head_tokens=4096, head_vocabulary=16384, micro_batch_tokens=8192)


def tiling_for(device_type: str) -> Tiling:
    return CPU_TILING if device_type == "cpu" else GPU_TILING


def shared_length(before: Any, row: Any) -> int:
    """How many leading tokens of the array `row` are worth taking from `before`. A row keeps its last one."""
    most = min(len(before), len(row) - 1)
    (differing,) = (before[:most] != row[:most]).nonzero()
    count = int(differing[0]) if len(differing) else most
    return count if count >= SHORTEST_SHARED else 0


def chunk_size(length: int, most: int) -> int:
    """The largest piece, when `length` is cut into equal pieces of at most `most`."""
    return -(-length // -(-length // most))
