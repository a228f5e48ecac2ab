"""Samples a group of replies to each prompt, and keeps the very token ids that were drawn.

A rollout is a token sequence with a loss mask, and nothing later assumes that the mask covers one stretch. So a sampler
for several turns could leave an environment's answers in the sequence, outside the mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_ops.chat.prompts import Prompt
from lora_ops.data.examples import SAMPLER_LOG_PROBS, Example, TokenSequence
from lora_ops.data.image_tokens import as_id_array
from lora_ops.inference.generator import Completion
from lora_ops.inference.sampling import Sampling
from lora_ops.model.interface import Model
from mlkit_core.progress import Progress


@dataclass
class Rollout:
    """Holds a prompt with one sampled reply, and what a judge has found out about that reply."""

    sequence: TokenSequence
    """The sampled tokens are the supervised ones."""
    is_cut: bool
    """This is true if the reply reached the token limit."""
    entropy_sum: float
    reward: float | None = None
    details: dict[str, str] = field(default_factory=dict)
    """The run's log shows these beside the reply."""

    @property
    def reply_ids(self) -> list[int]:
        return list(self.sequence.token_ids[self.sequence.supervised].tolist())

    def add_loss_input(self, name: str, values: NDArray[np.floating] | float) -> None:
        """Give the objective a value for each sampled token, or one value for all of them."""
        by_token = np.full(self.sequence.supervised_tokens, values, np.float32)
        self.sequence = replace(self.sequence, loss_inputs={**self.sequence.loss_inputs, name: by_token})


class Group(NamedTuple):
    """Holds some of the replies to one prompt."""

    prompt: Prompt
    rollouts: list[Rollout]

    def as_example(self) -> Example:
        return Example(self.prompt.row.place, tuple(rollout.sequence for rollout in self.rollouts), is_group=True)


def rollouts_of(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


@dataclass(frozen=True)
class GroupSampler:
    """Samples replies with one set of settings."""

    sampling: Sampling
    group_size: int
    progress: Progress

    def sample(self, model: Model, prompts: Sequence[Prompt], seed: Sequence[int]) -> list[Group]:
        """Return a group for each prompt. A reply's random numbers follow from the seed and its place, on any rank."""
        requests = (
            (prompt.token_ids, replace(self.sampling, seed=[*seed, prompt_index, sample_index]))
            for prompt_index, prompt in enumerate(prompts)
            for sample_index in range(self.group_size)
        )
        completions = dict(model.generate(requests, self.progress.check_stop))
        groups = []
        for prompt_index, prompt in enumerate(prompts):
            first = prompt_index * self.group_size
            own = [completions[index] for index in range(first, first + self.group_size)]
            own.sort(key=lambda completion: completion.token_ids)  # Replies that begin alike then share that start.
            groups.append(Group(prompt, [_as_rollout(prompt, completion) for completion in own]))
        return groups


def _as_rollout(prompt: Prompt, completion: Completion) -> Rollout:
    token_ids = as_id_array(prompt.token_ids + completion.token_ids)
    sequence = TokenSequence(
        token_ids,
        supervised=np.arange(len(token_ids)) >= len(prompt.token_ids),
        loss_inputs={SAMPLER_LOG_PROBS: np.array(completion.log_probs, np.float32)},
    )
    return Rollout(sequence, completion.finish_reason == "length", completion.entropy_sum)
