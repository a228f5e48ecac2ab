"""Measures an objective's loss on a set of examples, as a whole and for each of them."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.objectives.interface import Metrics, Objective, Totals


class RowLoss(NamedTuple):
    place: str
    value: float
    weight: int
    """The example counts this much in the whole loss: by its supervised tokens, or once if it is a pair."""


def mean_loss(objective: Objective, examples: Sequence[Example], log_probs: Sequence[Tensor]) -> Metrics:
    """Return the mean loss over the examples, and the objective's other metrics, given what `Model.log_probs` gave."""
    loss = objective.loss(examples, log_probs, Totals.of(examples))
    return {name: float(value) for name, value in loss.detached().items()}


def row_losses(objective: Objective, examples: Sequence[Example], log_probs: Sequence[Tensor]) -> list[RowLoss]:
    """Return the loss that each example would have on its own."""
    remaining = iter(log_probs)
    losses = []
    for example in examples:
        own_log_probs = list(islice(remaining, len(example.sequences)))
        value = mean_loss(objective, [example], own_log_probs)["loss"]
        losses.append(RowLoss(example.place, value, weight=1 if example.is_pair else example.supervised_tokens))
    return losses
