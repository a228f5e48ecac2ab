"""Ends a run: makes its result, and has its adapter written."""

from typing import Any

from lora_ops.launch.adapter_writer import AdapterWriter
from lora_ops.launch.job import Job
from lora_ops.launch.results import SampleReply, TrainResult
from lora_ops.launch.samples import sample_of
from lora_ops.launch.settings import TrainSettings
from lora_ops.launch.training_data import TrainingData
from lora_ops.loading.assembly import Recipe
from lora_ops.memory.footprint import CheckpointPolicy
from lora_ops.training.state import TrainingState, ValidationResult
from lora_ops.training.trainer import Trainer
from mlkit_core.spelling import flag
from mlkit_core.units import format_bytes


def finish(job: Job, recipe: Recipe, data: TrainingData, trainer: Trainer, writer: AdapterWriter) -> TrainResult:
    """Save the best weights as the adapter, mark the run as completed, and return its result."""
    settings = writer.settings
    if settings.keep_checkpoints:
        writer.save_checkpoint()
    saved = trainer.checkpoints.take_best()
    _warn_of_passed_limit(settings, trainer)
    _warn_if_worse_than_before(trainer, saved)
    if trainer.state.first_loss is not None and not trainer.state.tokens:
        trainer.progress.warn("No step had a reply to train on, so the adapter has learned nothing.")
    result = _result(job, settings, recipe, data, trainer, saved)
    result.checkpoints = list(map(str, writer.kept_checkpoints()))
    with trainer.recorder.finishing(result.model_dump_json(), result.summary_metrics()):
        writer.publish(result.summary_metrics())
    return result


def end_early(trainer: Trainer) -> None:
    """Prepare a run that was cancelled for `finish`, and say where it ends."""
    state = trainer.state
    total = trainer.schedule.total_steps
    warning = f"The run was cancelled after step {state.furthest_step:,} of {total:,}, and its adapter is saved."
    if state.furthest_step > state.step:
        warning += " It may have taken later steps, of which nothing was kept."
        warning += f" Its tokens, time, memory and training loss are those of its checkpoint at step {state.step:,}."
        state.last_validated = trainer.checkpoints.take_best()
        state.step = state.furthest_step
    trainer.progress.warn(warning)


def _warn_of_passed_limit(settings: TrainSettings, trainer: Trainer) -> None:
    peak_bytes = trainer.state.peak_bytes
    if settings.memory_limit and peak_bytes > settings.memory_limit:
        limit = flag("--memory-limit", format_bytes(settings.memory_limit))
        trainer.progress.warn(f"The run's peak of {format_bytes(peak_bytes)} passed {limit}.")


def _warn_if_worse_than_before(trainer: Trainer, saved: ValidationResult | None) -> None:
    before = trainer.state.first_validated
    if not saved or not before:
        return
    name = trainer.validation.deciding_metric
    if trainer.validation.gain(name, saved, before) < 0:
        side = "below" if saved.metrics[name] < before.metrics[name] else "above"
        trainer.progress.warn(f"The saved adapter's {name} is {side} the {before.metrics[name]:.4g} before training.")


def _result(
    job: Job,
    settings: TrainSettings,
    recipe: Recipe,
    data: TrainingData,
    trainer: Trainer,
    saved: ValidationResult | None,
) -> TrainResult:
    """Return the run's result. `saved` is the validation of the weights that are saved, if the run validates."""
    state = trainer.state
    replica = trainer.model.replica
    before = state.first_validated
    metrics = saved.metrics if saved else {}
    reply_metrics = trainer.validation.reply_metrics
    policy = CheckpointPolicy(state.fewest_kept_layers or 0, state.offloaded)
    ended_early = state.step < trainer.schedule.total_steps
    return TrainResult(
        task_id=state.task_id,
        status="completed",
        adapter=str(job.output),
        revision=settings.revision,
        objective=settings.objective,
        trainable_parameters=trainer.optimizer.trainable_parameters,
        adapted_modules=recipe.lora.adapted_modules(job.pretrained.spec),
        steps=state.step,
        tokens=state.tokens,
        train_seconds=round(state.seconds, 3),
        first_loss=state.first_loss,
        final_loss=state.last_loss,
        eval_loss=metrics.get("loss"),
        base_eval_loss=before.metrics.get("loss") if before else None,
        best_step=saved.step if saved else None,
        reward_accuracy=metrics.get("reward_accuracy"),
        reward_margin=metrics.get("reward_margin"),
        metrics={name: metrics[name] for name in reply_metrics} if saved else {},
        base_metrics={name: before.metrics[name] for name in reply_metrics} if before else {},
        samples=_samples(data, saved, before) or _sampled_replies(state, saved),
        stopped_early=ended_early if ended_early or settings.patience else None,
        memory=None if state.fewest_kept_layers is None else policy.name(replica.engine.report.layers),
        function_files=state.function_files,
        ranks=job.rank.world_size,
        shards=recipe.shards if settings.shard else None,
        kept_layers=state.fewest_kept_layers,
        peak_bytes=state.peak_bytes,
        **(_rollout_fields(reply_metrics, state, saved) if data.rollout_prompts else {}),
        **replica.execution(),
        **data.counts() | {"warnings": job.warnings},
    )


def _rollout_fields(reply_metrics: list[str], state: TrainingState, saved: ValidationResult | None) -> dict[str, Any]:
    """Return the fields about sampled replies, from the validations or else from the last step."""
    after = saved.metrics if saved else state.last_metrics
    before = state.first_validated.metrics if state.first_validated else {}
    reported_apart = ("reward", "kl", *reply_metrics)
    return {
        "reward": after.get("reward"),
        "base_reward": before.get("reward"),
        "kl": after.get("kl"),
        "base_kl": before.get("kl"),
        "rollout_metrics": {name: value for name, value in after.items() if name not in reported_apart},
    }


def _sampled_replies(state: TrainingState, saved: ValidationResult | None) -> list[SampleReply]:
    samples = saved.rollouts if saved else state.last_rollouts
    return [SampleReply(**sample.model_dump()) for sample in samples]


def _samples(data: TrainingData, saved: ValidationResult | None, before: ValidationResult | None) -> list[SampleReply]:
    """Return the first few validation prompts, each with its replies from after and before training."""
    if not saved or not before:
        return []
    replies = zip(data.prompts, saved.replies, before.replies, strict=False)
    return [sample_of(prompt, reply, base_reply) for prompt, reply, base_reply in replies]
