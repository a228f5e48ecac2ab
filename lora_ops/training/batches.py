"""Defines where a trainer gets each step's examples, and the two sources that read them from a dataset."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.evaluation.loss import mean_loss
from lora_ops.evaluation.reference import reference_log_probs, with_reference
from lora_ops.model.interface import Model
from lora_ops.objectives.interface import Metrics, Objective
from lora_ops.training.older_checkpoints import reference_by_sequence
from lora_ops.training.schedule import Schedule
from lora_ops.training.state import ValidationResult
from mlkit_core.progress import Progress
from mlkit_core.units import counted

REFERENCE_KEY = "reference/log_probs"


class BatchSource(Protocol):
    """Gives a trainer its examples, with whatever inputs the objective needs beside their tokens."""

    @property
    def has_validation(self) -> bool:
        """Return whether any data is held out."""

    def prepare(self, model: Model, progress: Progress) -> None:
        """Do the work that must come before the first step. A resumed run has called `load_state_dict` before this."""

    def batch(self, step: int, model: Model) -> tuple[list[Example], Metrics]:
        """Return the examples of a step, counted from zero, and any metrics of making them. There may be none."""

    def validate(self, model: Model, objective: Objective, step: int, progress: Progress) -> ValidationResult:
        """Measure the objective on the data that is held out, after this many steps. It may be interrupted."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return what a checkpoint must hold for this source to give the same batches after a resume."""

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Take back this source's entries from all the tensors of a checkpoint."""


class _FixedValidation:
    """Validates by the loss of a fixed list of examples."""

    validation_examples: Sequence[Example]

    @property
    def has_validation(self) -> bool:
        return bool(self.validation_examples)

    def validate(self, model: Model, objective: Objective, step: int, progress: Progress) -> ValidationResult:
        examples = self.validation_examples
        log_probs = model.log_probs(examples, lambda done, total: progress.check_stop())
        return ValidationResult(step=step, metrics=mean_loss(objective, examples, log_probs))


class ShuffledExamples(_FixedValidation):
    """Gives a fixed list of examples, in a new order for each epoch."""

    def __init__(self, train: Sequence[Example], validation: Sequence[Example], schedule: Schedule) -> None:
        self.validation_examples = validation
        self._train = train
        self._schedule = schedule

    def prepare(self, model: Model, progress: Progress) -> None:
        """Do nothing, since the examples are ready."""

    def batch(self, step: int, model: Model) -> tuple[list[Example], Metrics]:
        return [self._train[index] for index in self._schedule.indices(step)], {}

    def state_dict(self) -> dict[str, Tensor]:
        """Return nothing, since the order follows from the seed and the step."""
        return {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Do nothing, since nothing was saved."""


class PairsWithReference(_FixedValidation):
    """Gives shuffled preference pairs, each with the log-probabilities that the model gave it before training.

    Before its first step the model is its own reference, whether the adapter is new or continued. So one pass over the
    pairs then takes the place of a second model.
    """

    def __init__(self, train: Sequence[Example], validation: Sequence[Example], schedule: Schedule) -> None:
        self.validation_examples = validation
        self._schedule = schedule
        # A short run sees only some of the pairs, and only those are scored.
        self._train = {index: train[index] for index in schedule.used_indices()}
        self._reference: Tensor | None = None

    def prepare(self, model: Model, progress: Progress) -> None:
        pairs = self._all_pairs()
        if self._reference is None:
            progress.note(f"Scoring {counted(len(pairs), 'pair')} with the reference model")
            self._reference = reference_log_probs(model, pairs, lambda done, total: _advance(progress, done, total))
        scored = with_reference(pairs, self._reference)
        self.validation_examples = scored[len(self._train) :]
        self._train = dict(zip(self._train, scored[: len(self._train)], strict=True))

    def batch(self, step: int, model: Model) -> tuple[list[Example], Metrics]:
        return [self._train[index] for index in self._schedule.indices(step)], {}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the reference log-probabilities, which the model can no longer give once it has been trained."""
        return {} if self._reference is None else {REFERENCE_KEY: self._reference}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        if REFERENCE_KEY in tensors:
            # The copy outlives the checkpoint's file, from which the tensor is mapped.
            self._reference = reference_by_sequence(tensors[REFERENCE_KEY], self._all_pairs()).clone()

    def _all_pairs(self) -> list[Example]:
        return [*self._train.values(), *self.validation_examples]


def _advance(progress: Progress, done: int, total: int) -> None:
    progress.advance(done, total, unit="batch")
    progress.check_stop()
