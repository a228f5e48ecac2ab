"""Dropout masks that are recomputed, never stored.

Whether an element is kept depends only on the seed, its row and its column. So the mask is the same in the forward
and backward passes, under any chunking, and in both back ends. Each row and each column gets a well-mixed odd 32-bit
key; an element is kept when the product of its two keys, wrapped to a signed 32-bit number, reaches a threshold.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

LOW_32_BITS = 2**32 - 1
GOLDEN_RATIO = 0x9E3779B1
"""Multiplying by this number spreads consecutive indices over all 32 bits."""
# These are the two multipliers of MurmurHash3's finalizer.
MURMUR_MULTIPLIER_1 = 0x85EBCA6B
MURMUR_MULTIPLIER_2 = 0xC2B2AE35


def draw_seed() -> int:
    """Draw a seed for a mask from torch's global CPU generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(2**31, (), device="cpu"))


@dataclass(frozen=True)
class Dropout:
    """Describes the dropout mask of one (rows, columns) matrix. It is falsy if it drops nothing."""

    probability: float = 0.0
    seed: int = 0
    first_row: int = 0
    """The masked matrix may be a chunk of a batch. This is the index of its first row in that batch."""

    def __bool__(self) -> bool:
        return self.probability > 0

    @property
    def gain(self) -> float:
        """Return the factor that the kept elements must be scaled by. `mask` does not include it."""
        return 1 / (1 - self.probability)

    @property
    def threshold(self) -> int:
        """Return the signed 32-bit number that the product of an element's keys must reach for it to be kept."""
        return int(self.probability * 2**32) - 2**31

    def from_row(self, row: int) -> "Dropout":
        """Return the same dropout for a chunk that begins at this row of the batch."""
        return replace(self, first_row=row) if self else self

    def mask(self, like: Tensor) -> Tensor:
        """Return a (rows, columns) mask in the shape and dtype of `like`, with 1 for a kept element and otherwise 0."""
        rows, columns = like.shape
        # Row r is hashed from the even number 2·r and column c from the odd number 2·c + 1, all in one tensor.
        index = torch.arange(rows + columns, device=like.device).mul_(2)
        index[:rows] += 2 * self.first_row
        index[rows:] += 1 - 2 * rows
        row_keys, column_keys = self._keys(index).split((rows, columns))
        return torch.outer(row_keys, column_keys).ge_(self.threshold).to(like.dtype)

    def _keys(self, index: Tensor) -> Tensor:
        """Hash each index to an odd 32-bit key. The arithmetic is in int64, since torch has few uint32 operators."""
        key = (index * GOLDEN_RATIO & LOW_32_BITS) ^ self.seed
        key = (key ^ (key >> 16)) * MURMUR_MULTIPLIER_1 & LOW_32_BITS
        key = (key ^ (key >> 13)) * MURMUR_MULTIPLIER_2 & LOW_32_BITS
        return ((key ^ (key >> 16)) | 1).to(torch.int32)


NO_DROPOUT = Dropout()
