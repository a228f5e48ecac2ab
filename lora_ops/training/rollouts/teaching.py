"""Judges each sampled token by the log-probability that a teacher gives it, for distillation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lora_ops.data.examples import SAMPLER_LOG_PROBS, TEACHER_LOG_PROBS, Example, TokenSequence
from lora_ops.objectives.interface import Metrics
from lora_ops.training.rollouts.sampler import Group, rollouts_of
from mlkit_core.errors import Failed
from mlkit_core.spelling import flag

PADDING_LOG_PROB = -30.0
"""The student may draw an id that only pads its vocabulary, and that the teacher lacks. The id gets this score."""


@dataclass(frozen=True)
class TeacherJudge:
    """Implements `Judge` for distillation. The sampler must end a reply at any id that the teacher lacks."""

    log_probs: Callable[[Sequence[Example]], list[Tensor]]
    """This gives the teacher's log-probabilities at the run's temperature, as `Model.log_probs` does."""
    vocabulary: int
    """The teacher has this many ids."""
    skip_cut_replies: bool

    def score(self, groups: Sequence[Group], step: int) -> Metrics:
        examples = [group.as_example() for group in groups]
        examples = [replace(each, sequences=tuple(map(self._readable, each.sequences))) for each in examples]
        log_probs = self.log_probs(examples)

        differences = []
        for rollout, own_log_probs in zip(rollouts_of(groups), log_probs, strict=True):
            by_teacher = own_log_probs.float().numpy().copy()
            if rollout.sequence.token_ids[-1] >= self.vocabulary:
                by_teacher[-1] = PADDING_LOG_PROB
            if not np.isfinite(by_teacher).all():
                hint = f"Try {flag('--dtype', 'float32')}, and check the teacher's weights."
                raise Failed("non_finite_logits", "The teacher's log-probabilities are not finite.", hint)
            rollout.add_loss_input(TEACHER_LOG_PROBS, by_teacher)
            differences.append(rollout.sequence.loss_inputs[SAMPLER_LOG_PROBS] - by_teacher)
            rollout.details["kl"] = f"{differences[-1].mean():.3g}"
        return {"kl": float(np.concatenate(differences).mean(dtype=np.float64))}

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        examples = []
        for prompt, rollouts in groups:
            if trained := [rollout for rollout in rollouts if not (rollout.is_cut and self.skip_cut_replies)]:
                examples.append(Group(prompt, trained).as_example())
        return examples

    def _readable(self, sequence: TokenSequence) -> TokenSequence:
        """Return the sequence with a stand-in for its last token, if the teacher lacks that."""
        return TokenSequence(sequence.token_ids.clip(max=self.vocabulary - 1), sequence.supervised)
