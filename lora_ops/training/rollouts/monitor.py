"""Logs sample replies as a run goes, and warns when its rollouts can teach the model little."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from lora_ops.evaluation.metrics import as_text
from lora_ops.training.rollouts.rewarding import has_equal_rewards
from lora_ops.training.rollouts.sampler import Group, Rollout, rollouts_of
from lora_ops.training.state import RolloutSample, TrainingState
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.text import shortened
from mlkit_core.units import counted

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

JUDGED_GROUPS = 16
"""A warning rests on at least this many groups, unless the whole run has fewer."""
NEARLY_ALL = 0.9
LOGGED_STEPS = 20
"""The log shows replies of about this many of a run's steps."""
LOGGED_CHARACTERS = 2000
SAMPLED_GROUPS = 3


@dataclass(kw_only=True)
class Monitor:
    state: TrainingState
    total_steps: int
    max_tokens: int
    skip_cut_replies: bool
    tokenizer: "PreTrainedTokenizerBase"
    progress: Progress
    log: Callable[[str], None]
    """This writes to the run's log, and not to the terminal."""
    _recent: list[Group] = field(default_factory=list)
    _recent_steps: int = 0
    _has_warned_of_rewards: bool = False
    _has_warned_of_cuts: bool = False

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        """Take note of the scored groups of a step, which counts from 1."""
        self.state.last_rollouts = self.samples_of(groups)
        if step in (1, self.total_steps) or step % max(1, self.total_steps // LOGGED_STEPS) == 0:
            self._log_replies(step, groups[0])

        self._recent += groups
        self._recent_steps += 1
        is_whole_run = self._recent_steps == self.total_steps
        if len(self._recent) >= JUDGED_GROUPS or is_whole_run:
            self._check_rewards(step)
            self._check_cuts(step)
            self._recent = []
            self._recent_steps = 0

    def samples_of(self, groups: Sequence[Group]) -> list[RolloutSample]:
        """Return the best and the worst reply to each of the first few prompts, or one reply if they are as good."""
        return [
            RolloutSample(
                row=group.prompt.row.place,
                prompt=group.prompt.text,
                reference=as_text(group.prompt.references[0]) if group.prompt.references else None,
                reply=self._text_of(rollout),
                reward=rollout.reward,
            )
            for group in groups[:SAMPLED_GROUPS]
            for rollout in _best_and_worst(group)
        ]

    def _log_replies(self, step: int, group: Group) -> None:
        lines = [f"Step {step:,}, {group.prompt.row.place}: {shortened(group.prompt.text, LOGGED_CHARACTERS)!r}"]
        for rollout in _best_and_worst(group):
            details = [f"{name} {value}" for name, value in rollout.details.items()]
            if rollout.is_cut:
                details.append("cut")
            lines.append(f"  {', '.join(details)}: {shortened(self._text_of(rollout), LOGGED_CHARACTERS)!r}")
        self.log("\n".join(lines))

    def _text_of(self, rollout: Rollout) -> str:
        return str(self.tokenizer.decode(rollout.reply_ids, skip_special_tokens=True))

    def _check_rewards(self, step: int) -> None:
        groups = self._recent
        equal_groups = [group for group in groups if has_equal_rewards(group)]
        rewards = Counter(rollout.reward for rollout in rollouts_of(equal_groups) if rollout.reward is not None)
        if self._has_warned_of_rewards or not rewards or len(equal_groups) < NEARLY_ALL * len(groups):
            return
        self._has_warned_of_rewards = True
        ((usual_reward, _),) = rewards.most_common(1)
        self.progress.warn(
            f"At step {step:,}, all the replies had the same reward in {len(equal_groups):,} of the last "
            f"{counted(len(groups), 'group')}, most often {usual_reward:g}. Such a group teaches nothing. "
            "If that reward is the best, the model needs harder prompts. If it is the worst, check the reward against "
            "the replies in the run's log, give partial credit or easier prompts, or begin with SFT. "
            f"A higher {flag('--temperature')} or {flag('--group-size')} makes the replies differ more."
        )

    def _check_cuts(self, step: int) -> None:
        rollouts = rollouts_of(self._recent)
        cut_fraction = fmean(rollout.is_cut for rollout in rollouts)
        if self._has_warned_of_cuts or cut_fraction < NEARLY_ALL:
            return
        self._has_warned_of_cuts = True
        effect = "are not trained on" if self.skip_cut_replies else "are judged unfinished"
        self.progress.warn(
            f"At step {step:,}, {cut_fraction:.0%} of the last {len(rollouts):,} replies were cut at "
            f"{flag('--max-tokens', self.max_tokens)}, so they {effect}. Raise that limit, or ask for "
            f"short replies with {flag('--system')}. A model that never stops needs SFT first."
        )


def _best_and_worst(group: Group) -> list[Rollout]:
    """Return the replies with the highest and the lowest reward, or the first reply if there is no such order."""
    if has_equal_rewards(group):
        return group.rollouts[:1]
    rewarded = [rollout for rollout in group.rollouts if rollout.reward is not None]
    ranked = sorted(rewarded, key=lambda rollout: rollout.reward or 0.0)
    return [ranked[-1], ranked[0]]
