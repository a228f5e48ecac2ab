"""Puts together what a run needs to train on its own replies: a sampler, and its rewards or its teacher."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lora_ops.architectures.lora import LoraSpec
from lora_ops.data.examples import count_tokens
from lora_ops.evaluation.generation import reply_stop_ids
from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.inference.sampling import Sampling
from lora_ops.launch.objective import require_exact_log_probs
from lora_ops.launch.rollout_data import RolloutPrompts, longest_group
from lora_ops.launch.settings import TrainSettings
from lora_ops.launch.training_data import TrainingData
from lora_ops.loading.assembly import Recipe, load_for_evaluation
from lora_ops.loading.base_fingerprint import base_fingerprint
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.teacher import find_teacher, require_context, require_same_tokens
from lora_ops.memory.teacher import can_be_own_teacher, teacher_dtypes
from lora_ops.model.interface import Model
from lora_ops.model.local import LocalModel
from lora_ops.model.other_adapter import OtherAdapter
from lora_ops.model.replica import Replica
from lora_ops.training.memory_fit import Fit, TeacherWork, Workload
from lora_ops.training.rollouts.monitor import Monitor
from lora_ops.training.rollouts.rewarding import RewardConfig, RewardJudge
from lora_ops.training.rollouts.sampler import GroupSampler
from lora_ops.training.rollouts.source import Judge, Rollouts
from lora_ops.training.rollouts.teaching import TeacherJudge
from lora_ops.training.schedule import Schedule
from lora_ops.training.state import TrainingState, require_unchanged
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag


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
        self.functions.use_columns_of(self.prompts.both)
        self._record_reward_files()
        self._teacher = self._teacher_recipe() if self.settings.teacher else None

    def workload(self, data: TrainingData, world_size: int) -> Workload:
        """Return the most work that a step can be, whatever replies are drawn."""
        settings = self.settings
        longest_prompt = max(data.train + data.validation, key=len)
        group = longest_group(longest_prompt, settings.group_size, self._room_after(len(longest_prompt)))
        teacher = None
        if self._teacher:
            # Only rank 0 holds the teacher, so that one scores the whole step.
            step_tokens = count_tokens([group]) * settings.batch_size
            teacher = TeacherWork(self._teacher, settings.teacher_stream_weights, step_tokens)
        reply_limit = max(
            settings.max_tokens, data.reply_limit(self.student.pretrained.tokenizer) if data.prompts else 0
        )
        return Workload(
            examples=[group],
            step_tokens=count_tokens([group]) * math.ceil(settings.batch_size / world_size),
            stream_weights=settings.stream_weights,
            prompts=self.prompts.both + data.prompts,
            reply_tokens=reply_limit,
            replies_at_once=math.ceil(settings.batch_size * settings.group_size / world_size),
            teacher=teacher,
        )

    def source(self, model: Model, fit: Fit, schedule: Schedule, log: Callable[[str], None]) -> Rollouts:
        """Return the batch source. The model must still have the adapter that the run began with."""
        settings = self.settings
        pretrained = self.student.pretrained
        stop_ids = reply_stop_ids(model, pretrained, has_chats=any(each.row.chats for each in self.prompts.both))
        judge: Judge
        if settings.teacher:
            judge = self._teacher_judge(model, fit)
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
            tokenizer=pretrained.tokenizer,
            progress=self.progress,
            log=log,
        )
        return Rollouts(
            train=self.prompts.train,
            validation=self.prompts.validation,
            schedule=schedule,
            seed=settings.seed,
            sampler=GroupSampler(sampling, settings.group_size, self.progress),
            judge=judge,
            monitor=monitor,
        )

    def _room_after(self, prompt_length: int) -> int:
        """Return the most tokens in a reply to a prompt of this length, which the model's context may limit."""
        context = self.student.pretrained.spec.max_positions
        return min(self.settings.max_tokens, context - prompt_length) if context else self.settings.max_tokens

    def _record_reward_files(self) -> None:
        """Keep each reward file's hash in the state, and warn if a resumed run finds another."""
        earlier_digests = set(self.state.reward_files.values())
        self.state.reward_files = dict(self.functions.digests)
        for file, digest in self.functions.digests.items():
            self.progress.note(f"Running the rewards in {file}, whose SHA-256 is {digest}")
            if earlier_digests and digest not in earlier_digests:
                self.progress.warn(
                    f"{Path(file).name} has changed, so the steps from {self.state.step + 1:,} on use the new version."
                )

    def _teacher_recipe(self) -> Recipe | None:
        """Check the teacher, and describe how to load it. Return None if the student's own weights can serve."""
        settings = self.settings
        state = self.state
        student = self.student.pretrained
        teacher = find_teacher(str(settings.teacher), student.trust_remote_code, state.teacher_revision)
        is_own_base = teacher.name == student.name and not teacher.adapter
        if is_own_base:
            teacher = replace(teacher, revision=student.commit)
        require_same_tokens(teacher, student)
        longest_prompt = max(len(prompt.token_ids) for prompt in self.prompts.both)
        require_context(teacher, longest_prompt + self._room_after(longest_prompt))
        state.teacher_revision = teacher.commit
        state.teacher_fingerprint = require_unchanged("teacher", state.teacher_fingerprint, [_fingerprint(teacher)])

        if is_own_base and self._can_share_weights():
            if not student.adapter:
                self.progress.warn(
                    "The teacher is the model that the run begins with, so there is nothing to learn. "
                    f"Give another teacher, or the {flag('--adapter')} that should regain its base model's skills."
                )
            self.progress.note("The teacher is the base model, so it needs no weights of its own")
            return None

        dtype, weight_dtype = teacher_dtypes(self.student.hardware.execution.precision.dtype, teacher.spec)
        quantize = settings.teacher_quantize or (self.student.hardware.quantize if is_own_base else "none")
        wanted = settings.pick(HardwareConfig, dtype=dtype, weight_dtype=weight_dtype, quantize=quantize)
        hardware = choose_hardware(wanted, teacher.spec, teacher.lora)
        require_exact_log_probs("distill", hardware.execution.path, hardware.execution.reason)
        return Recipe(
            pretrained=teacher, hardware=hardware, lora=replace(teacher.lora or LoraSpec(targets=[]), dropout=0)
        )

    def _can_share_weights(self) -> bool:
        student = self.student
        adapter = student.pretrained.adapter
        if adapter and (adapter.changes_base_weights or adapter.config.get("layer_replication")):
            return False
        return can_be_own_teacher(student.lora, student.hardware.quantize, self.settings.teacher_quantize)

    def _teacher_judge(self, model: Model, fit: Fit) -> TeacherJudge:
        teacher: Model | OtherAdapter
        if self._teacher is None:
            teacher = OtherAdapter.zeros(model)
            vocabulary = model.replica.engine.spec.vocab_size
        else:
            assert fit.teacher is not None
            recipe = self._teacher
            loaded = load_for_evaluation(recipe.pretrained, recipe.hardware, fit.teacher.streaming, self.progress)
            require_exact_log_probs("distill", loaded.engine.report.path, loaded.engine.report.path_reason)
            teacher = LocalModel(Replica(loaded, fit.teacher.limits), self.progress.warn)
            model.replica.count_memory_of(teacher.replica)
            vocabulary = loaded.engine.spec.vocab_size
            how = "{path} path, {dtype}, quantize {quantize}, {streamed_layers} streamed layers"
            self.progress.note(f"Teacher {recipe.pretrained.name}: {how.format(**teacher.replica.execution())}")
        return self.settings.pick(TeacherJudge, teacher=teacher, vocabulary=vocabulary, progress=self.progress)


def _fingerprint(teacher: Pretrained) -> str:
    """Return a text that changes when the teacher's weights do."""
    adapter_digest = teacher.adapter.digest() if teacher.adapter else ""
    return f"{teacher.commit or base_fingerprint(teacher.name)} {adapter_digest}"
