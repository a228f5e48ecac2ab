"""Judges replies by their rewards, and turns those into GRPO's advantages as TRL does."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from types import SimpleNamespace
from typing import TYPE_CHECKING

from lora_ops.chat.parsing import ReplyParser
from lora_ops.chat.prompts import Prompt
from lora_ops.data.examples import ADVANTAGES, REFERENCE_LOG_PROBS, Example
from lora_ops.evaluation.function_file import FunctionOutput
from lora_ops.evaluation.function_names import function_of, metrics_in, short_name
from lora_ops.evaluation.metrics import reply_score
from lora_ops.evaluation.user_functions import GeneratedReply, UserFunctions
from lora_ops.model.other_adapter import OtherAdapter
from lora_ops.objectives.interface import Metrics
from lora_ops.training.rollouts.sampler import Group, Rollout, rollouts_of
from lora_ops.training.schedule import Schedule
from mlkit_core.progress import Progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEVIATION_FLOOR = 1e-4
"""This is added to a group's standard deviation before the advantages are divided by that."""
REWARD_PREFIX = "rewards."
"""The mean of each single reward is reported under this prefix and the reward's name."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    """Each field is the flag of the same name."""

    reward: Sequence[str]
    reward_weights: Sequence[float]
    scale_rewards: bool
    skip_cut_replies: bool
    temperature: float
    batch_size: int


@dataclass(kw_only=True)
class RewardJudge:
    """Implements `Judge` for GRPO."""

    config: RewardConfig
    functions: UserFunctions
    reference: OtherAdapter | None
    """This is the adapter as it was before training, if the loss has a KL term."""
    tokenizer: "PreTrainedTokenizerBase"
    schedule: Schedule
    progress: Progress
    _has_warned_of_none: bool = False

    def score(self, groups: Sequence[Group], step: int) -> Metrics:
        values_by_metric: defaultdict[str, list[float]] = defaultdict(list)
        # A function never gets more replies at once than a step has, so that one time limit suits validation too.
        for start in range(0, len(groups), self.config.batch_size):
            self._score_together(groups[start : start + self.config.batch_size], step, values_by_metric)
        self._warn_of_unscored_replies(groups)

        rewards = [reward for group in groups for reward in _rewards_of(group)]
        metrics = {"reward": fmean(rewards)} if rewards else {}
        metrics |= {name: fmean(values) for name, values in values_by_metric.items() if values}
        metrics["equal_reward_fraction"] = fmean(map(has_equal_rewards, groups))
        return metrics

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        counted_tokens = 0
        trained_groups = []
        trained_advantages = []
        for group in groups:
            trained = []
            for rollout, advantage in zip(group.rollouts, advantages_of(group, self.config.scale_rewards), strict=True):
                if rollout.is_cut and self.config.skip_cut_replies:
                    continue
                counted_tokens += rollout.sequence.supervised_tokens
                has_gradient = advantage != 0 or self.reference is not None
                if has_gradient:
                    trained.append(rollout)
                    trained_advantages.append(advantage)
            if trained:
                trained_groups.append(Group(group.prompt, trained))

        # The loss should be Σ advantage·log p / counted_tokens, but the objective sees and divides by only the
        # trained_tokens. So each advantage is multiplied by trained_tokens / counted_tokens.
        rollouts = rollouts_of(trained_groups)
        trained_tokens = sum(rollout.sequence.supervised_tokens for rollout in rollouts)
        for rollout, advantage in zip(rollouts, trained_advantages, strict=True):
            rollout.add_loss_input(ADVANTAGES, advantage * trained_tokens / counted_tokens)

        if self.reference and rollouts:
            examples = [group.as_example() for group in trained_groups]
            log_probs = self.reference.log_probs(examples, temperature=self.config.temperature)
            for rollout, own_log_probs in zip(rollouts, log_probs, strict=True):
                rollout.add_loss_input(REFERENCE_LOG_PROBS, own_log_probs.float().numpy())
        return [group.as_example() for group in trained_groups]

    def _score_together(self, groups: Sequence[Group], step: int, values_by_metric: dict[str, list[float]]) -> None:
        """Give each rollout the weighted sum of its rewards, and add the single values to `values_by_metric`."""
        rollouts = rollouts_of(groups)
        replies = [self._as_reply(group.prompt, rollout) for group in groups for rollout in group.rollouts]
        weights = self.config.reward_weights or [1.0] * len(self.config.reward)
        for reward, weight in zip(self.config.reward, weights, strict=True):
            name = short_name(reward)
            output = self._output_of(reward, replies, step)
            for rollout, value in zip(rollouts, output.values, strict=True):
                rollout.details[name] = "None" if value is None else f"{value:g}"
                if value is not None:
                    rollout.reward = (rollout.reward or 0.0) + weight * value
                    values_by_metric[REWARD_PREFIX + name].append(value)
            for metric, values in output.metrics.items():
                values_by_metric[f"logged.{metric}"] += filter(math.isfinite, values)
            for column, texts in output.extras.items():
                for rollout, text in zip(rollouts, texts, strict=False):
                    rollout.details[column] = text

    def _output_of(self, reward: str, replies: Sequence[GeneratedReply], step: int) -> FunctionOutput:
        if function := function_of(reward):
            schedule = self.schedule
            epoch = step / schedule.steps_per_epoch
            state = SimpleNamespace(global_step=step, max_steps=schedule.total_steps, epoch=epoch)
            return self.functions.call(function, replies, state)
        (metric,) = metrics_in([reward])
        values: list[float | None] = [reply_score(metric, reply.parsed, reply.prompt.references) for reply in replies]
        return FunctionOutput(values, metrics={}, extras={})

    def _as_reply(self, prompt: Prompt, rollout: Rollout) -> GeneratedReply:
        token_ids = rollout.reply_ids
        without_stop_token = token_ids if rollout.is_cut else token_ids[:-1]
        text = str(self.tokenizer.decode(without_stop_token, skip_special_tokens=True))
        parsed = self._parser.parse(prompt.token_ids, without_stop_token, prompt.tools)
        return GeneratedReply(prompt, token_ids, text, parsed)

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.tokenizer)

    def _warn_of_unscored_replies(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if len(_rewards_of(group)) < len(group.rollouts) and not self._has_warned_of_none:
                self._has_warned_of_none = True
                self.progress.warn(
                    f"For {group.prompt.row.where}, every reward function returned None for a reply. Such a reply has "
                    "no advantage, and does not count in the mean reward. Return a low number to discourage it."
                )


def has_equal_rewards(group: Group) -> bool:
    """Return whether no reply of the group is better than another."""
    return len(set(_rewards_of(group))) < 2


def advantages_of(group: Group, divides_by_deviation: bool) -> list[float]:
    """Return how far each reply's reward exceeds the group's mean. A reply without a reward gets zero."""
    if has_equal_rewards(group):
        return [0.0] * len(group.rollouts)
    rewards = _rewards_of(group)
    mean = fmean(rewards)
    divisor = stdev(rewards) + DEVIATION_FLOOR if divides_by_deviation else 1.0
    return [0.0 if rollout.reward is None else (rollout.reward - mean) / divisor for rollout in group.rollouts]


def _rewards_of(group: Group) -> list[float]:
    return [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
