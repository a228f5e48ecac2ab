"""Gives the trainer fresh rollouts for each step: it samples replies, has a judge score them, and reports on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from torch import Tensor

from lora_ops.chat.prompts import Prompt
from lora_ops.data.examples import Example
from lora_ops.model.interface import Model
from lora_ops.objectives.interface import Metrics, Objective
from lora_ops.training.rollouts.monitor import Monitor
from lora_ops.training.rollouts.sampler import Group, GroupSampler, rollouts_of
from lora_ops.training.schedule import RandomStream, Schedule
from lora_ops.training.state import ValidationResult
from mlkit_core.errors import Failed
from mlkit_core.progress import Progress


class Judge(Protocol):
    """Decides how good sampled replies are, by rewards or by a teacher."""

    def score(self, groups: Sequence[Group], step: int) -> Metrics:
        """Note each rollout's score on the rollout, and return the metrics of them all."""

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """Return the scored rollouts that have a gradient, with the inputs that the objective needs."""


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    """Implements `BatchSource` for the objectives that train on the model's own replies."""

    train: Sequence[Prompt]
    validation: Sequence[Prompt]
    schedule: Schedule
    seed: int
    batch_size: int
    sampler: GroupSampler
    judge: Judge
    monitor: Monitor

    @property
    def has_validation(self) -> bool:
        return bool(self.validation)

    def prepare(self, model: Model, progress: Progress) -> None:
        """Do nothing, since each step makes its own examples."""

    def batch(self, step: int, model: Model) -> tuple[list[Example], Metrics]:
        prompts = [self.train[index] for index in self.schedule.indices(step)]
        groups = self.sampler.sample(model, prompts, seed=[self.seed, int(RandomStream.ROLLOUTS), step])
        metrics = self.judge.score(groups, step) | _reply_metrics(groups)
        self.monitor.observe(step + 1, groups)
        return self.judge.examples(groups), metrics

    def validate(self, model: Model, objective: Objective, step: int, progress: Progress) -> ValidationResult:
        # Every validation draws the same random numbers, so that only the model differs between two of them.
        seed = [self.seed, int(RandomStream.VALIDATION_ROLLOUTS)]
        groups = []
        for start in range(0, len(self.validation), self.batch_size):  # The memory plan is for one step's replies.
            progress.check_stop()
            groups += self.sampler.sample(model, self.validation[start : start + self.batch_size], [*seed, start])
        metrics = self.judge.score(groups, step) | _reply_metrics(groups)
        if objective.main_metric not in metrics:
            message = "Every reward function returned None for every reply to the validation prompts."
            raise Failed("function_failed", message, "Mend the functions, or validate on rows that they can score.")
        samples = self.monitor.samples_of(groups)
        return ValidationResult(step=step, metrics=metrics, rollouts=samples)

    def state_dict(self) -> dict[str, Tensor]:
        """Return nothing, since the replies follow from the seed, the step and the weights."""
        return {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Do nothing, since nothing was saved."""


def _reply_metrics(groups: Sequence[Group]) -> Metrics:
    rollouts = rollouts_of(groups)
    tokens = sum(rollout.sequence.supervised_tokens for rollout in rollouts)
    return {
        "reply_tokens": tokens / len(rollouts),
        "cut_fraction": fmean(rollout.is_cut for rollout in rollouts),
        "entropy": sum(rollout.entropy_sum for rollout in rollouts) / tokens,
    }
