"""Puts together what a run needs to train on its own replies: a sampler, and its rewards or its teacher."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lora_ops.data.examples import count_tokens
from lora_ops.evaluation.generation import reply_stop_ids
from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.inference.sampling import Sampling
from lora_ops.launch.rollout_data import RolloutPrompts, longest_group
from lora_ops.launch.settings import TrainSettings
from lora_ops.launch.teacher import checked_teacher, load_teacher, teacher_judge
from lora_ops.launch.training_data import TrainingData
from lora_ops.loading.assembly import Recipe
from lora_ops.model.interface import Model
from lora_ops.model.local import LocalModel
from lora_ops.model.other_adapter import OtherAdapter
from lora_ops.training.memory_fit import Fit, TeacherWork, Workload
from lora_ops.training.rollouts.monitor import Monitor
from lora_ops.training.rollouts.rewarding import RewardConfig, RewardJudge
from lora_ops.training.rollouts.sampler import GroupSampler
from lora_ops.training.rollouts.source import Judge, Rollouts
from lora_ops.training.schedule import Schedule
from lora_ops.training.state import TrainingState
from mlkit_core.progress import Progress


@dataclass
class RolloutSetup:
    """Makes its checks before any weight is loaded, and then builds the run's batch source."""

    settings: TrainSettings
    student: Recipe
    prompts: RolloutPrompts
    functions: UserFunctions
    state: TrainingState
    progress: Progress

    def __post_init__(self) -> None:
        self._teacher_recipe: Recipe | None = None
        self._teacher: LocalModel | None = None
        if self.settings.teacher:
            longest_prompt = max(len(prompt.token_ids) for prompt in self.prompts.both)
            longest = longest_prompt + self._room_after(longest_prompt)
            self._teacher_recipe = checked_teacher(self.settings, self.student, longest, self.state, self.progress)

    def workload(self, data: TrainingData, world_size: int) -> Workload:
        """Return the most work that a step can be, whatever replies are drawn."""
        settings = self.settings
        longest_prompt = max(data.train + data.validation, key=len)
        group = longest_group(longest_prompt, settings.group_size, self._room_after(len(longest_prompt)))
        teacher = None
        if self._teacher_recipe:
            # Only rank 0 holds the teacher, so that one scores the whole step.
            step_tokens = count_tokens([group]) * settings.batch_size
            teacher = TeacherWork(self._teacher_recipe, settings.teacher_stream_weights, step_tokens)
        reply_limit = max(
            settings.max_tokens, data.reply_limit(self.student.pretrained.tokenizer) if data.prompts else 0
        )
        return Workload(
            examples=[group],
            step_tokens=count_tokens([group]) * math.ceil(settings.batch_size / world_size),
            stream_weights=settings.stream_weights,
            prompts=data.scored_prompts,
            reply_tokens=reply_limit,
            replies_at_once=math.ceil(settings.batch_size * settings.group_size / world_size),
            teacher=teacher,
        )

    def load_teacher(self, fit: Fit) -> None:
        """Load a teacher that has weights of its own. Do so before other ranks start, which could not wait long."""
        if self._teacher_recipe and fit.teacher:
            self._teacher = load_teacher(self._teacher_recipe, fit.teacher, self.progress)

    def source(self, model: Model, schedule: Schedule, log: Callable[[str], None]) -> Rollouts:
        """Return the batch source. The model must still have the adapter that the run began with."""
        settings = self.settings
        pretrained = self.student.pretrained
        stop_ids = reply_stop_ids(model, pretrained, has_chats=any(each.row.chats for each in self.prompts.both))
        judge: Judge
        if settings.teacher:
            judge = teacher_judge(self._teacher, model, settings, self.progress)
            stop_ids += range(judge.vocabulary, pretrained.spec.vocab_size)
        else:
            judge = RewardJudge(
                config=settings.pick(RewardConfig),
                functions=self.functions,
                reference=OtherAdapter(model) if settings.beta else None,
                tokenizer=pretrained.tokenizer,
                schedule=schedule,
                progress=self.progress,
            )
        sampling = Sampling(
            max_tokens=settings.max_tokens, stop_ids=stop_ids, temperature=settings.temperature, is_rollout=True
        )
        monitor = Monitor(
            state=self.state,
            total_steps=schedule.total_steps,
            max_tokens=settings.max_tokens,
            skip_cut_replies=settings.skip_cut_replies,
            tokenizer=pretrained.tokenizer,
            progress=self.progress,
            log=log,
        )
        return Rollouts(
            train=self.prompts.train,
            validation=self.prompts.validation,
            schedule=schedule,
            seed=settings.seed,
            batch_size=settings.batch_size,
            sampler=GroupSampler(sampling, settings.group_size, self.progress),
            judge=judge,
            monitor=monitor,
        )

    def _room_after(self, prompt_length: int) -> int:
        """Return the most tokens in a reply to a prompt of this length, which the model's context may limit."""
        context = self.student.pretrained.spec.max_positions
        return min(self.settings.max_tokens, context - prompt_length) if context else self.settings.max_tokens
