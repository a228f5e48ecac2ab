"""Dropout masks that are recomputed, never stored.

Whether an element is kept depends only on the seed, its row and its column. So the mask is the same in the forward
and backward passes, under any chunking, and in both back ends. Each row and each column gets a well-mixed odd 32-bit
key; an element is kept when the product of its two keys, wrapped to a signed 32-bit number, reaches a threshold.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SEED_LIMIT = 2**31
# The golden ratio and the two multipliers of MurmurHash3's finaliser.
SPREAD, MIX_1, MIX_2 = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35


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
        """Ones for the kept elements of `like` (rows, columns) and zeros for the dropped, in its type."""
        rows, columns = like.shape
        row_keys = self._keys(2 * np.arange(self.first_row, self.first_row + rows, dtype=np.uint32))
        column_keys = self._keys(2 * np.arange(columns, dtype=np.uint32) + 1)
        products = torch.outer(row_keys.to(like.device), column_keys.to(like.device))
        return products.ge_(self.threshold).to(like.dtype)

    def _keys(self, index: NDArray[np.uint32]) -> Tensor:
        key = (index * np.uint32(SPREAD)) ^ np.uint32(self.seed)
        key = (key ^ (key >> 16)) * np.uint32(MIX_1)
        key = (key ^ (key >> 13)) * np.uint32(MIX_2)
        return torch.from_numpy(((key ^ (key >> 16)) | 1).view(np.int32))
