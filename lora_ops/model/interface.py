"""Defines what a trainer, a batch source or an evaluation can ask of a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.inference.generator import Completion
from lora_ops.inference.sampling import Sampling
from lora_ops.model.replica import Replica
from lora_ops.objectives.interface import Metrics, Objective

OnProgress = Callable[[int, int], None]
"""This is called with the number of waves that are done, and their total. `batching.py` defines a wave."""


class Model(Protocol):
    """A model in one process, or on all the ranks of a run.

    It splits its work into micro-batches itself. If the device runs out of memory, it tries again with less, and warns.
    """

    replica: Replica
    """This process's copy of the model. The optimizer updates it, and checkpoints are taken from it."""

    def log_probs(
        self, examples: Sequence[Example], on_progress: OnProgress | None = None, *, temperature: float = 1.0
    ) -> list[Tensor]:
        """Return a tensor of shape (supervised tokens,) for each sequence of the examples, in their order.

        The tensors are on the host. Dropout is off, and no gradient is computed. The stock path knows only a
        sequence's mean, and gives that for each token, so `require_exact_log_probs` keeps other objectives off it.
        """

    def forward_backward(
        self, examples: Sequence[Example], objective: Objective, *, loss_scale: float = 1.0, seed: int = 0
    ) -> Metrics:
        """Leave the gradient of the examples' loss in the adapter's `.grad`, which must be zero, and return the
        metrics.

        The gradient is multiplied by `loss_scale`, as float16 needs. `seed` decides the dropout masks.
        """

    def generate(
        self, requests: Iterable[tuple[Sequence[int], Sampling]], before_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Completion]]:
        """Reply to each prompt with the adapter as it is now, and yield its index and its reply as that finishes.

        Several samples of one prompt are several requests, which share its keys and values. `before_step` may raise.
        """

    def peak_bytes(self, optimizer_bytes: int = 0) -> int:
        """Return the most tensor memory that any one device has held so far."""
