"""Turns a job's settings into data, a model and a trainer, and the finished training into a result."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from lora_ops.architectures.lora import LoraSpec
from lora_ops.choices import ObjectiveName
from lora_ops.data.dataset import Dataset
from lora_ops.evaluation.reference import reference_log_probs, with_reference
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.job import Job
from lora_ops.launch.recorded import beta_for, objective_for, require_exact_log_probs
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import PREFERENCE_LR, TrainSettings
from lora_ops.launch.settings_files import write_settings
from lora_ops.launch.training_data import TrainingData, load_training_data
from lora_ops.loading.assembly import Recipe, load_for_training
from lora_ops.loading.hardware import Hardware, HardwareConfig, choose_device, choose_hardware, sharing_cores
from lora_ops.loading.untrained_tokens import untrained_tokens
from lora_ops.memory.footprint import CheckpointPolicy
from lora_ops.objectives.interface import Objective
from lora_ops.objectives.preference import objective_named
from lora_ops.training.checkpoints import Checkpoints, stop_also_on
from lora_ops.training.distributed.group import broadcast
from lora_ops.training.distributed.leader import leading
from lora_ops.training.distributed.step import DistributedStep
from lora_ops.training.memory_fit import fit_to_memory
from lora_ops.training.optimizer import Optimizer, OptimizerConfig
from lora_ops.training.schedule import Schedule, ScheduleConfig
from lora_ops.training.state import TrainingState, require_unchanged
from lora_ops.training.step import TrainStep
from lora_ops.training.trainer import Trainer, TrainerConfig
from mlkit_core.errors import Interrupted
from mlkit_core.progress import Progress
from mlkit_core.store.runs import RunRecorder
from mlkit_core.units import counted, format_bytes


def execute(job: Job, recorder: RunRecorder, progress: Progress) -> TrainResult:
    state = job.resumed or TrainingState(
        task_id=job.task_id, settings={}, started=datetime.now(), quantized_experts=True, splits_by_prompt=True
    )
    with translating_oom_errors(), sharing_cores(job.rank):
        recipe = _recipe(job, state, progress)
        hardware = choose_hardware(recipe.hardware, job.pretrained.spec, recipe.lora, job.rank)
        data = load_training_data(job, state, progress)
        name = objective_for(job.settings.objective, data.dataset)
        settings = _resolved(job.settings, name, hardware, data.dataset, progress)
        state.settings = settings.model_dump(mode="json")

        objective = objective_named(name, settings.beta or 0)
        fit = fit_to_memory(recipe, hardware, objective.items(data.train), job.rank)
        state.micro_batch_tokens = min(state.micro_batch_tokens or fit.micro_batch_tokens, fit.micro_batch_tokens)
        with _loaded(replace(recipe, memory_limit=fit.memory_limit), objective, job, state, progress) as step:
            require_exact_log_probs(name, step.model.mlkit_report.path, step.model.mlkit_report.path_reason)
            _warn_of_untrained_tokens(step.model, data.dataset, job, progress)
            stop_also_on(step.model.generation_config, data.dataset.stop_token_ids)
            trainer = _trainer(job, settings, state, data, step, recorder, progress)
            with progress.graceful_stop():
                trainer.train()
                trainer.checkpoints.publish(step.model, partial(_write_companions, job, settings), _has_embeddings(job))
        if settings.memory_limit and state.peak_bytes > settings.memory_limit:
            peak, limit = format_bytes(state.peak_bytes), format_bytes(settings.memory_limit)
            progress.warn(f"The run's peak of {peak} passed --memory-limit {limit}.")
    return _result(job, recipe.lora, trainer, data.counts() | {"warnings": job.warnings, "objective": name})


def _resolved(
    settings: TrainSettings, objective: ObjectiveName, hardware: Hardware, dataset: Dataset, progress: Progress
) -> TrainSettings:
    """With what was left to mlkit filled in, so that a resumed or repeated run makes the same choices."""
    chosen: dict[str, Any] = hardware.described() | {"device": settings.device, "objective": objective}
    chosen |= {"max_length": dataset.max_length, "thinking": dataset.thinking}
    chosen["beta"] = beta_for(settings.beta, objective, progress)
    if objective != "sft" and "lr" not in settings.model_fields_set:
        chosen["lr"] = PREFERENCE_LR
    return settings.model_copy(update=chosen)


def _recipe(job: Job, state: TrainingState, progress: Progress) -> Recipe:
    settings, pretrained, spec = job.settings, job.pretrained, job.pretrained.spec
    lora = pretrained.adapter.lora(spec) if pretrained.adapter else settings.pick(LoraSpec)
    if spec.exact and not pretrained.adapter:
        lora.check_targets(spec)
    progress.warn_all(list(lora.caveats(spec)))
    return Recipe(
        pretrained=pretrained,
        hardware=settings.pick(HardwareConfig, quantize_experts=state.quantized_experts),
        lora=replace(lora, trains_more=True) if settings.train_tokens else lora,
        token_ids=list(map(pretrained.token_id, settings.train_tokens)),
        seed=settings.seed,
        shard=settings.shard,
        memory=settings.memory,
        memory_limit=settings.memory_limit,
    )


@contextmanager
def _loaded(
    recipe: Recipe, objective: Objective, job: Job, state: TrainingState, progress: Progress
) -> Iterator[TrainStep]:
    """The model, on every rank if there are several."""
    tokens = state.micro_batch_tokens

    def load(kind: type[TrainStep]) -> TrainStep:
        loaded = load_for_training(recipe, job.rank)
        state.model_fingerprint = require_unchanged("model", state.model_fingerprint, loaded.fingerprints)
        return kind(loaded, objective, tokens, progress.warn)

    if job.rank.world_size == 1:
        yield load(TrainStep)
        return
    with leading(job.rank, choose_device(recipe.hardware.device, job.rank).type):
        broadcast((replace(recipe, pretrained=replace(recipe.pretrained)), objective, tokens))  # without its caches
        try:
            yield load(DistributedStep)
        except Interrupted as stop:
            if stop.code == "stopped":  # between steps, where the others wait for a command
                broadcast(None)
            raise
        broadcast(None)


def _trainer(
    job: Job,
    settings: TrainSettings,
    state: TrainingState,
    data: TrainingData,
    step: TrainStep,
    recorder: RunRecorder,
    progress: Progress,
) -> Trainer:
    optimizer = Optimizer(step.model, settings.pick(OptimizerConfig), step.hardware)
    schedule, checkpoints = (
        Schedule(data.train, settings.pick(ScheduleConfig)),
        Checkpoints(job.output, job.task_id, optimizer, job.pretrained.spec),
    )
    recorder.start_at(state.step, schedule.total_steps, state.settings)
    if job.resumed:
        checkpoints.restore(state)
        progress.note(f"Resuming after step {state.step:,}")
    how = "{path} path, {backend} kernels, {dtype} on {device}".format(**step.execution())
    ranks = f", {job.rank.world_size} ranks" if job.rank.world_size > 1 else ""
    progress.note(f"{optimizer.trainable_parameters:,} trainable parameters; {how}{ranks}")
    if settings.objective == "dpo":
        started = time.perf_counter()
        _add_reference(data, schedule.used_rows(), step, checkpoints, progress)
        state.seconds += time.perf_counter() - started
    config = settings.pick(TrainerConfig)
    return Trainer(config, state, schedule, data.validation, step, optimizer, checkpoints, recorder, progress)


def _add_reference(
    data: TrainingData, used: list[int], step: TrainStep, checkpoints: Checkpoints, progress: Progress
) -> None:
    """Before its first step the model is its own reference, whether the adapter is new or continued."""
    pairs = [data.train[index] for index in used] + data.validation
    if checkpoints.reference is None:
        progress.note(f"Scoring {counted(len(pairs), 'pair')} with the reference model")
        checkpoints.reference = reference_log_probs(step, pairs, partial(progress.advance, unit="batch"))
    scored = with_reference(pairs, checkpoints.reference)
    for index, pair in zip(used, scored, strict=False):
        data.train[index] = pair
    data.validation[:] = scored[len(used) :]


def _warn_of_untrained_tokens(model: Any, dataset: Dataset, job: Job, progress: Progress) -> None:
    tokenizer = job.pretrained.tokenizer
    if tokens := tokenizer.convert_ids_to_tokens(untrained_tokens(model, dataset.supervised_special_ids(tokenizer))):
        flags = " ".join(f"--train-tokens {shlex.quote(token)}" for token in tokens)
        progress.warn(
            f"The base model never learned {', '.join(tokens)}: its head cannot tell such a token from others, so LoRA "
            f"alone will not teach it to write one, or to stop on it. Train a new adapter with {flags}, or start "
            "from an instruction-tuned model."
        )


def _has_embeddings(job: Job) -> bool:
    return bool(job.pretrained.adapter and job.pretrained.adapter.embedding_rows)


def _write_companions(job: Job, settings: TrainSettings, folder: Path) -> None:
    job.pretrained.tokenizer.save_pretrained(folder)
    write_settings(settings, folder)


def _result(job: Job, lora: LoraSpec, trainer: Trainer, counts: dict[str, Any]) -> TrainResult:
    state, best = trainer.state, trainer.checkpoints.best
    policy = CheckpointPolicy(state.fewest_kept_layers or 0, state.offloaded)
    return TrainResult(
        task_id=state.task_id,
        status="completed",
        adapter=str(job.output),
        trainable_parameters=trainer.optimizer.trainable_parameters,
        adapted_modules=lora.adapted_modules(job.pretrained.spec),
        steps=state.step,
        tokens=state.tokens,
        train_seconds=round(state.seconds, 3),
        first_loss=state.first_loss,
        final_loss=state.last_loss,
        eval_loss=best.loss if best else None,
        best_step=best.step if best else None,
        **(best.metrics if best else {}),
        memory=policy.name(trainer.step.model.mlkit_report.layers),
        ranks=job.rank.world_size,
        kept_layers=state.fewest_kept_layers,
        peak_bytes=state.peak_bytes,
        **trainer.step.execution(),
        **counts,
    )
