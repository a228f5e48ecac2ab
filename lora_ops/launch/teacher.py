"""Checks a run's teacher before any weight is loaded, and then loads it and makes it the run's judge."""

from dataclasses import replace
from functools import partial

from lora_ops.launch.objective import require_exact_log_probs
from lora_ops.launch.settings import TrainSettings
from lora_ops.loading.assembly import Recipe, load_for_evaluation
from lora_ops.loading.base_fingerprint import base_fingerprint
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.teacher import (
    Student,
    find_teacher,
    require_context,
    require_same_tokens,
    separate_teacher,
)
from lora_ops.memory.teacher import teacher_dtypes
from lora_ops.model.interface import Model
from lora_ops.model.local import LocalModel
from lora_ops.model.other_adapter import OtherAdapter
from lora_ops.model.replica import Replica
from lora_ops.training.memory_fit import Fit
from lora_ops.training.rollouts.teaching import TeacherJudge
from lora_ops.training.state import TrainingState, require_unchanged
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag


def checked_teacher(
    settings: TrainSettings, student: Recipe, longest_sequence: int, state: TrainingState, progress: Progress
) -> Recipe | None:
    """Check the teacher, and describe how to load it. Return None if the student's own weights can serve."""
    own = student.pretrained
    teacher = find_teacher(str(settings.teacher), own.trust_remote_code, state.teacher_revision)
    if teacher.name == own.name and not teacher.adapter:
        teacher = replace(teacher, revision=own.commit)
    require_same_tokens(teacher, own)
    require_context(teacher, longest_sequence)
    state.teacher_revision = teacher.commit
    state.teacher_fingerprint = require_unchanged("teacher", state.teacher_fingerprint, [_fingerprint(teacher)])

    as_student = Student(own.name, student.lora, student.hardware.quantize, own.adapter)
    form = separate_teacher(teacher, teacher.spec, settings.teacher_quantize, as_student)
    has_same_rounding = form is None or form.quantize == student.hardware.quantize
    if (teacher.name, teacher.adapter_folder) == (own.name, own.adapter_folder) and has_same_rounding:
        progress.warn(
            "The teacher is the model that the run begins with, so there is nothing to learn. "
            f"Give another teacher, or the {flag('--adapter')} that should regain its base model's skills."
        )
    if form is None:
        progress.note("The teacher is the base model, so it needs no weights of its own")
        return None

    dtype, weight_dtype = teacher_dtypes(student.hardware.execution.precision.dtype, teacher.spec)
    wanted = settings.pick(HardwareConfig, dtype=dtype, weight_dtype=weight_dtype, quantize=form.quantize)
    hardware = choose_hardware(wanted, teacher.spec, teacher.lora)
    require_exact_log_probs("distill", hardware.execution.path, hardware.execution.reason)
    return Recipe(pretrained=teacher, hardware=hardware, lora=form.lora)


def load_teacher(recipe: Recipe, fit: Fit, progress: Progress) -> LocalModel:
    """Load the teacher on this rank alone."""
    pretrained = recipe.pretrained
    loaded = load_for_evaluation(pretrained, recipe.hardware, fit.streaming, progress)
    report = loaded.engine.report
    require_exact_log_probs("distill", report.path, report.path_reason)
    progress.note(
        f"Teacher {pretrained.adapter_folder or pretrained.name}: {report.path} path, "
        f"quantize {loaded.hardware.quantize}, {loaded.engine.weights.streamed_layers} streamed layers"
    )
    return LocalModel(Replica(loaded, fit.limits), progress.warn)


def teacher_judge(
    teacher: LocalModel | None, student: Model, settings: TrainSettings, progress: Progress
) -> TeacherJudge:
    """Return the judge for a loaded teacher, or without one for the student's base model."""
    if teacher is None:
        log_probs = partial(OtherAdapter.zeros(student).log_probs, temperature=settings.temperature)
        return TeacherJudge(log_probs, student.replica.engine.spec.vocab_size, settings.skip_cut_replies)

    def check_stop(done: int, total: int) -> None:
        progress.check_stop()

    student.replica.count_memory_of(teacher.replica)
    log_probs = partial(teacher.log_probs, on_progress=check_stop, temperature=settings.temperature)
    return TeacherJudge(log_probs, teacher.replica.engine.spec.vocab_size, settings.skip_cut_replies)


def _fingerprint(teacher: Pretrained) -> str:
    """Return a text that changes when the teacher's weights do."""
    adapter_digest = teacher.adapter.digest() if teacher.adapter else ""
    return f"{teacher.commit or base_fingerprint(teacher.name)} {adapter_digest}"
