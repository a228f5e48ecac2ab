"""Dropout masks that are recomputed, never stored.

Whether an element is kept depends only on the seed, its row and its column. So the mask is the same in the forward
and backward passes, under any chunking, and in both back ends. Each row and each column gets a well-mixed odd 32-bit
key; an element is kept when the product of its two keys, wrapped to a signed 32-bit number, reaches a threshold.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

LOW_32_BITS = 2**32 - 1
# The golden ratio and the two multipliers of MurmurHash3's finaliser.
SPREAD, MIX_1, MIX_2 = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


@dataclass(frozen=True)
class Dropout:
    probability: float = 0.0
    seed: int = 0
    first_row: int = 0
    """Where the rows at hand begin in the whole batch."""

    def __bool__(self) -> bool:
        return self.probability > 0

    @property
    def gain(self) -> float:
        """The factor on the kept elements."""
        return 1 / (1 - self.probability)

    @property
    def threshold(self) -> int:
        return int(self.probability * 2**32) - 2**31

    def from_row(self, row: int) -> "Dropout":
        return replace(self, first_row=row) if self else self

    def mask(self, like: Tensor) -> Tensor:
        """Ones for the kept elements of `like` (rows, columns) and zeros for the dropped, in its dtype."""
        rows, columns = like.shape
        index = torch.arange(rows + columns, device=like.device).mul_(2)
        index[:rows] += 2 * self.first_row
        index[rows:] += 1 - 2 * rows
        row_keys, column_keys = self._keys(index).split((rows, columns))
        return torch.outer(row_keys, column_keys).ge_(self.threshold).to(like.dtype)

    def _keys(self, index: Tensor) -> Tensor:
        """Unsigned 32-bit arithmetic, done in int64 because torch has little of it."""
        key = (index * SPREAD & LOW_32_BITS) ^ self.seed
        key = (key ^ (key >> 16)) * MIX_1 & LOW_32_BITS
        key = (key ^ (key >> 13)) * MIX_2 & LOW_32_BITS
        return ((key ^ (key >> 16)) | 1).to(torch.int32)
