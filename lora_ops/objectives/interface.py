"""Defines what an objective is: a few traits, and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from lora_ops.data.examples import Example

if TYPE_CHECKING:
    from torch import Tensor

DataKind = Literal["replies", "pairs", "prompts"]
"""An objective learns from single replies and texts, from preference pairs, or from its own replies to prompts."""
Metrics = dict[str, float]
"""Named measurements of a step or a validation, such as `loss` and `reward_accuracy`."""


class Totals(NamedTuple):
    """The size of a whole step or validation set, over all its micro-batches and ranks. A loss is divided by these."""

    examples: int
    supervised_tokens: int
    """The tokens of rejected replies are not counted."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Totals":
        tokens = sum(sequence.supervised_tokens for example in examples for sequence in example.chosen)
        return cls(len(examples), tokens)


class Loss(NamedTuple):
    """What some examples add to the loss and to the other metrics of their whole step. Every tensor is a scalar."""

    value: "Tensor"
    metrics: dict[str, "Tensor"]

    def detached(self) -> dict[str, "Tensor"]:
        """Return the loss and the metrics by name, without the autograd graph."""
        named = {"loss": self.value, **self.metrics}
        return {name: tensor.detach() for name, tensor in named.items()}


@dataclass(frozen=True)
class Objective(ABC):
    """A training loss. The class attributes are its traits, which are all that other code asks about it."""

    data_kind: ClassVar[DataKind]
    default_lr: ClassVar[float]
    default_beta: ClassVar[float | None] = None
    """None means that the objective has no beta."""
    needs_reference: ClassVar[bool] = False
    """Whether each sequence must carry the log-probability that the model gave it before training."""
    is_cross_entropy: ClassVar[bool] = False
    """Whether the loss is the one that transformers computes. It then has a perplexity, and runs on any model."""
    main_metric: ClassVar[str] = "loss"
    """Progress shows this metric, and it decides which validation is the best."""
    higher_is_better: ClassVar[bool] = False

    beta: float = 0.0
    temperature: float = 1.0
    """The logits are divided by this before they give the log-probabilities."""

    @abstractmethod
    def loss(self, examples: Sequence[Example], log_probs: Sequence["Tensor"], totals: Totals) -> Loss:
        """Return what these examples add to the loss of their step, so that the sum over its parts is the mean.

        `log_probs` has a tensor of shape (supervised tokens,) for each sequence of the examples, in their order.
        A pair comes whole, but any other example may come as one example for each of its sequences.
        Reading a tensor's values here would make the host wait for a GPU.
        """
