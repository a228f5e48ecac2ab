"""Scores examples with other values in the adapter of the model that is being trained.

That gives a reference model, or the base model as a teacher, without a second copy of the frozen weights. It works on
every path and on every rank, since the model itself does not learn of the change.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.model.interface import Model


class OtherAdapter:
    """Holds a second value for each of a model's trainable parameters, on the host."""

    def __init__(self, model: Model) -> None:
        """Remember the adapter as it is now."""
        self._model = model
        self._parameters = [each for each in model.replica.module.parameters() if each.requires_grad]
        self._values = [parameter.detach().to("cpu", copy=True) for parameter in self._parameters]

    @classmethod
    def zeros(cls, model: Model) -> Self:
        """Return the adapter that gives the base model. The model must train nothing but LoRA's own matrices."""
        other = cls(model)
        for value in other._values:
            value.zero_()
        return other

    def log_probs(self, examples: Sequence[Example], *, temperature: float) -> list[Tensor]:
        """Return what `Model.log_probs` gives with these values in the adapter."""
        self._swap()
        try:
            return self._model.log_probs(examples, temperature=temperature)
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for index, parameter in enumerate(self._parameters):
            present = parameter.to("cpu", copy=True)
            parameter.copy_(self._values[index])
            self._values[index] = present
