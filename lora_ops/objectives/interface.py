"""What an objective is."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from lora_ops.data.examples import Example


class BatchSize(NamedTuple):
    """Of a whole step or validation set, over all its micro-batches and ranks."""

    rows: int
    tokens: int
    """The supervised ones, without those of rejected replies."""

    @classmethod
    def of(cls, rows: Sequence[Example]) -> "BatchSize":
        return cls(len(rows), sum(sequence.supervised_tokens for row in rows for sequence in row.chosen))


class Objective(Protocol):
    def items(self, rows: Sequence[Example]) -> list[Example]:
        """The rows in the smallest parts that have a loss of their own. No item is split over micro-batches."""

    def shares(self, items: Sequence[Example], log_probs: Tensor, whole: BatchSize) -> dict[str, Tensor]:
        """What these items add to the whole batch's `loss`, and to its other metrics.

        `log_probs` holds, for each sequence of the items, the summed log-probability of its supervised tokens.
        """
