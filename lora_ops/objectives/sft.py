"""Supervised fine-tuning: the mean negative log-likelihood of the supervised tokens."""

from collections.abc import Sequence

from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.objectives.interface import BatchSize


class Sft:
    def items(self, rows: Sequence[Example]) -> list[Example]:
        return [Example(row.place, (sequence,)) for row in rows for sequence in row.chosen]

    def shares(self, items: Sequence[Example], log_probs: Tensor, whole: BatchSize) -> dict[str, Tensor]:
        return {"loss": -log_probs.sum() / whole.tokens}
