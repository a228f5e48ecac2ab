"""Implements `Model` for a single process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.inference.generator import Completion
from lora_ops.inference.sampling import Sampling
from lora_ops.model.batching import Wave, longest_first
from lora_ops.model.interface import OnProgress
from lora_ops.model.recovery import retrying, save_evaluation_memory, save_training_memory
from lora_ops.model.replica import Replica
from lora_ops.objectives.interface import Metrics, Objective, Totals


@dataclass
class LocalModel:
    replica: Replica
    warn: Callable[[str], None]

    def log_probs(
        self, examples: Sequence[Example], on_progress: OnProgress | None = None, *, temperature: float = 1.0
    ) -> list[Tensor]:
        def work() -> list[Tensor]:
            return self.replica.log_probs(self._waves(examples), on_progress, temperature)

        def save_memory() -> str | None:
            return save_evaluation_memory(self.replica, self._waves(examples))

        log_probs = retrying(work, save_memory, self.replica.hardware.device, self.warn)
        return in_given_order(log_probs, examples, longest_first(examples))

    def forward_backward(
        self, examples: Sequence[Example], objective: Objective, *, loss_scale: float = 1.0, seed: int = 0
    ) -> Metrics:
        totals = Totals.of(examples)

        def work() -> Metrics:
            return self.replica.accumulate_gradients(self._waves(examples), objective, totals, loss_scale, seed)

        def save_memory() -> str | None:
            kept_layers = self.replica.engine.policy.latest.kept_layers
            return save_training_memory(self.replica, self._waves(examples), kept_layers)

        return retrying(work, save_memory, self.replica.hardware.device, self.warn)

    def generate(
        self, requests: Iterable[tuple[Sequence[int], Sampling]], before_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Completion]]:
        return self.replica.generator(self.warn).complete(requests, before_step)

    def peak_bytes(self, optimizer_bytes: int = 0) -> int:
        return self.replica.peak_bytes(optimizer_bytes)

    def _waves(self, examples: Sequence[Example]) -> list[Wave]:
        return self.replica.batcher.split(examples[index] for index in longest_first(examples))


def in_given_order(log_probs: Sequence[Tensor], examples: Sequence[Example], order: Sequence[int]) -> list[Tensor]:
    """Sort the sequences' log-probabilities back, after the examples were run in the order of these indices."""
    remaining = iter(log_probs)
    by_example = {index: [next(remaining) for _ in examples[index].sequences] for index in order}
    return [tokens for index in range(len(examples)) for tokens in by_example[index]]
