"""What an objective is."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from lora_ops.data.examples import Example


class Objective(Protocol):
    """A step's loss is the sum of `loss` over its micro-batches and ranks, divided by the `weight` of all its items."""

    def items(self, rows: Sequence[Example]) -> list[Example]:
        """The rows in the smallest parts that have a loss of their own. No item is split over micro-batches."""

    def weight(self, items: Sequence[Example]) -> int: ...

    def loss(self, items: Sequence[Example], log_probs: Tensor) -> Tensor:
        """`log_probs` holds, for each sequence of the items, the summed log-probability of its supervised tokens."""
