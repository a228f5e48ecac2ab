"""Supervised fine-tuning: the mean negative log-likelihood of the supervised tokens."""

from collections.abc import Sequence

from torch import Tensor

from lora_ops.data.examples import Example, count_supervised


class Sft:
    def items(self, rows: Sequence[Example]) -> list[Example]:
        return [Example(row.place, (sequence,)) for row in rows for sequence in row.sequences]

    def weight(self, items: Sequence[Example]) -> int:
        return count_supervised(items)

    def loss(self, items: Sequence[Example], log_probs: Tensor) -> Tensor:
        return -log_probs.sum()
