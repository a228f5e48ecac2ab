"""Turns a job's settings into data, a model and a trainer, and runs them. Start here to read how a run works."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from clearml_ops.tracking.facts import gather_facts
from lora_ops.architectures.lora import LoraSpec
from lora_ops.chat.dataset import TokenizedDataset
from lora_ops.choices import ObjectiveName
from lora_ops.data.digests import data_facts
from lora_ops.evaluation.function_names import functions_in
from lora_ops.evaluation.generation import GenerationEvaluator
from lora_ops.evaluation.scoring import Scorer
from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.failures import translating_oom_errors
from lora_ops.inference.generation_config import add_stop_tokens
from lora_ops.launch.adapter_writer import AdapterWriter
from lora_ops.launch.finishing import end_early, finish
from lora_ops.launch.function_files import function_facts, record_function_files
from lora_ops.launch.function_flags import scores_of
from lora_ops.launch.job import Job
from lora_ops.launch.objective import beta_for, learning_rate_for, objective_for, require_exact_log_probs
from lora_ops.launch.parent import copy_parent, parent_facts
from lora_ops.launch.results import TrainResult
from lora_ops.launch.rollouts import RolloutSetup
from lora_ops.launch.settings import TrainSettings
from lora_ops.launch.training_data import TrainingData, load_training_data
from lora_ops.loading.assembly import Recipe, load_for_training
from lora_ops.loading.feature_stores import features_on_disk
from lora_ops.loading.hardware import Hardware, HardwareConfig, choose_hardware, sharing_cores
from lora_ops.loading.untrained_tokens import untrained_tokens
from lora_ops.model.batching import BatchLimits
from lora_ops.model.interface import Model
from lora_ops.model.local import LocalModel
from lora_ops.model.replica import Replica
from lora_ops.objectives import objective_class, samples_replies
from lora_ops.objectives.interface import Objective
from lora_ops.training.allocator import keep_freed_memory, return_freed_memory
from lora_ops.training.batches import BatchSource, PairsWithReference, ShuffledExamples
from lora_ops.training.checkpoints import Checkpoints
from lora_ops.training.distributed.group import broadcast, wait_for_all_ranks
from lora_ops.training.distributed.leader import leading
from lora_ops.training.distributed.model import MultiRankModel
from lora_ops.training.distributed.own_files import with_own_files
from lora_ops.training.memory_fit import Fit, Workload, fit_to_memory, largest_step_tokens
from lora_ops.training.optimizer import Optimizer, OptimizerConfig
from lora_ops.training.schedule import Schedule, ScheduleConfig
from lora_ops.training.state import TrainingState, require_unchanged
from lora_ops.training.trainer import Trainer, TrainerConfig
from lora_ops.training.validation import Validation
from mlkit_core.errors import BadInput, Interrupted
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.store.runs import StopRequest


def execute(job: Job, recorder: RunRecorder, progress: Progress, on_training: Callable[[], None]) -> TrainResult:
    """Train a job to its end. `on_training` is called once nothing is left that could refuse the run."""
    state = job.resumed or TrainingState.new(job.task_id)
    # A user's file is loaded first, so that a mistake in it is reported at once.
    function_names = [] if job.only_save else functions_in(scores_of(job.settings))
    functions = UserFunctions(function_names, job.settings.function_timeout, progress)
    with translating_oom_errors(), sharing_cores(job.rank), functions, ExitStack() as stack:
        write_parent = _parent_writer(job)
        recipe = _recipe(job, state, progress)
        data = load_training_data(job.settings, job.pretrained, state, progress)
        name = objective_for(job.settings.objective, data.dataset)
        settings = _resolved_settings(job, name, recipe.hardware, data.dataset, progress)
        state.settings = settings.model_dump(mode="json")
        objective = _objective(name, settings)
        functions.use_columns_of(data.scored_prompts)
        if not job.only_save:
            record_function_files(functions, state, progress)
        rollouts = None
        if data.rollout_prompts:
            rollouts = RolloutSetup(settings, recipe, data.rollout_prompts, functions, state, progress)
        work = rollouts.workload(data, job.rank.world_size) if rollouts else _workload(job, data)
        fit = _plan_memory(job, recipe, work, state, progress)
        features = stack.enter_context(features_on_disk(data.images, job.pretrained, recipe.hardware, progress))
        if features:
            return_freed_memory()  # The threads that load the model would not reuse what the tower has freed.
        recipe = replace(recipe, memory_limit=fit.memory_limit, streaming=fit.streaming, shards=fit.shards)
        recipe = replace(recipe, image_features=features)
        if rollouts:
            rollouts.load_teacher(fit)

        with _loaded_on_all_ranks(recipe, fit.limits, job, state, progress) as model:
            report = model.replica.engine.report
            require_exact_log_probs(name, report.path, report.path_reason)
            _warn_of_untrained_tokens(model, data.dataset, job, progress)
            add_stop_tokens(model.replica.module.generation_config, data.dataset.stop_token_ids)
            schedule = Schedule(len(data.train), settings.pick(ScheduleConfig))
            source: BatchSource
            if rollouts:
                source = rollouts.source(model, schedule, recorder.log)
            else:
                source = _fixed_source(objective, data, schedule)
            generation = GenerationEvaluator(
                data.prompts, data.reply_limit(job.pretrained.tokenizer), job.pretrained, progress
            )
            validation = Validation(source, objective, Scorer(settings.eval_metric, functions, progress), generation)
            writer = AdapterWriter(
                job=job,
                settings=settings,
                state=state,
                module=model.replica.module,
                has_images=bool(data.images),
                needs_reference=objective.needs_reference,
                warn=progress.warn,
            )
            trainer = _trainer(job, writer, model, validation, schedule, write_parent, recorder, progress)
            step = _step_to_save(state) if job.only_save else state.step
            recorder.start_at(step, schedule.total_steps, state.settings)
            recorder.add_facts(gather_facts() | data_facts(settings.data, state.data_fingerprint))
            recorder.add_facts(function_facts(state) | parent_facts(job.pretrained.adapter))
            on_training()

            if not job.only_save:
                trainer.prepare()
            with progress.graceful_stop(), progress.polling(recorder.stop_wanted):
                if job.only_save or not _try_to_train_to_the_end(trainer):
                    end_early(trainer)
                return finish(job, recipe, data, trainer, writer)


def _step_to_save(state: TrainingState) -> int:
    """Return the last step of which a restored run has weights. Raise if it has only those from before training."""
    if state.furthest_step == 0:
        message = "The run's checkpoint is from before its first step, and its best weights cannot be used."
        raise BadInput("nothing_to_save", message, f"Train it again with {flag('--resume', True)}.")
    return state.furthest_step


def _try_to_train_to_the_end(trainer: Trainer) -> bool:
    """Train, and return False if the run is cancelled with an adapter to save. A run that is only stopped raises."""
    try:
        trainer.train()
    except Interrupted:
        if trainer.recorder.stop_request() != StopRequest.SAVE or trainer.state.furthest_step == 0:
            raise
        return False
    return True


def _objective(name: ObjectiveName, settings: TrainSettings) -> Objective:
    temperature = settings.temperature if samples_replies(name) else 1.0
    return objective_class(name)(beta=settings.beta or 0, temperature=temperature)


def _parent_writer(job: Job) -> Callable[[Path], None] | None:
    """Return a function that copies the adapter which a new run continues, after checking that it is unchanged."""
    parent = job.pretrained.adapter
    if job.resumed or not parent:
        return None
    return partial(copy_parent, parent, parent.digest())


def _recipe(job: Job, state: TrainingState, progress: Progress) -> Recipe:
    """Describe the model to load. This is where a run chooses its adapter's shape and its hardware."""
    settings = job.settings
    pretrained = job.pretrained
    spec = pretrained.spec
    if pretrained.adapter:
        lora = pretrained.adapter.lora(spec)
    else:
        lora = settings.pick(LoraSpec)
        if spec.exact:
            lora.check_targets(spec)
    progress.warn_all(list(lora.caveats(spec)))
    if settings.train_tokens:
        lora = replace(lora, trains_more=True)
    token_ids = list(map(pretrained.token_id, settings.train_tokens))

    wanted = settings.pick(HardwareConfig, quantize_experts=not state.earlier_rules.dense_experts)
    return Recipe(
        pretrained=pretrained,
        hardware=choose_hardware(wanted, spec, lora, job.rank),
        lora=lora,
        token_ids=token_ids,
        seed=settings.seed,
        shards=job.rank.world_size if settings.shard else 1,
        memory=settings.memory,
        memory_limit=settings.memory_limit,
    )


def _resolved_settings(
    job: Job, objective: ObjectiveName, hardware: Hardware, dataset: TokenizedDataset, progress: Progress
) -> TrainSettings:
    """Return the settings with mlkit's own choices filled in, so that a resumed or repeated run makes the same ones."""
    settings = job.settings
    chosen = hardware.described() | {
        "device": settings.device,  # A run may be resumed on another device.
        "objective": objective,
        "max_length": dataset.max_length,
        "thinking": dataset.thinking,
        "beta": beta_for(settings.beta, objective, progress),
        "lr": learning_rate_for(settings, objective),
        "revision": job.pretrained.commit,
    }
    return settings.model_copy(update=chosen)


def _workload(job: Job, data: TrainingData) -> Workload:
    """Return the work of a run that trains on the data's own replies."""
    return Workload(
        examples=data.train,
        step_tokens=largest_step_tokens(data.train, job.settings.batch_size, job.rank.world_size),
        stream_weights=job.settings.stream_weights,
        prompts=data.prompts,
        reply_tokens=data.reply_limit(job.pretrained.tokenizer),
    )


def _plan_memory(job: Job, recipe: Recipe, work: Workload, state: TrainingState, progress: Progress) -> Fit:
    """Fit the run into memory, and record the size of its micro-batches in the state."""
    fit = fit_to_memory(recipe, work, job.rank, progress)
    # A resumed run keeps its micro-batches if they still fit, so that its weights stay bit-identical.
    if not state.micro_batch_tokens or state.micro_batch_tokens > fit.limits.micro_batch_tokens:
        state.micro_batch_tokens = fit.limits.micro_batch_tokens
    return fit._replace(limits=fit.limits._replace(micro_batch_tokens=state.micro_batch_tokens))


@contextmanager
def _loaded_on_all_ranks(
    recipe: Recipe, limits: BatchLimits, job: Job, state: TrainingState, progress: Progress
) -> Iterator[Model]:
    """Yield the model, after loading it on every rank if there are several."""
    if job.rank.world_size == 1:
        yield LocalModel(_load_replica(recipe, limits, job, state, progress), progress.warn)
        return
    with leading(job.rank, recipe.hardware.device.type):
        # Pin the commit, so that every rank loads the same files. A copy also has no cached properties to pickle.
        pinned = replace(recipe.pretrained, revision=recipe.pretrained.commit)
        broadcast((replace(recipe, pretrained=pinned), limits))
        with with_own_files(recipe, job.rank):
            replica = _load_replica(recipe, limits, job, state, progress)
            wait_for_all_ranks()
            yield MultiRankModel(replica, progress.warn)


def _load_replica(recipe: Recipe, limits: BatchLimits, job: Job, state: TrainingState, progress: Progress) -> Replica:
    loaded = load_for_training(recipe, job.rank, progress, wait_for_all_ranks)
    state.model_fingerprint = require_unchanged("model", state.model_fingerprint, loaded.fingerprints)
    if loaded.hardware.device.type == "cpu":
        keep_freed_memory(is_memory_scarce=recipe.streaming is not None)
    return Replica(loaded, limits)


def _trainer(
    job: Job,
    writer: AdapterWriter,
    model: Model,
    validation: Validation,
    schedule: Schedule,
    write_parent: Callable[[Path], None] | None,
    recorder: RunRecorder,
    progress: Progress,
) -> Trainer:
    """Put the trainer together, and restore its checkpoint if the run is resumed."""
    pretrained = job.pretrained
    settings = writer.settings
    state = writer.state
    source = validation.source
    optimizer = Optimizer(model.replica.module, settings.pick(OptimizerConfig), model.replica.hardware)
    checkpoints = Checkpoints(job.output, state, optimizer, source, pretrained.spec, progress.warn, write_parent)
    if job.resumed:
        checkpoints.restore()
        progress.note(f"Resuming after step {state.step:,}")

    how = "{path} path, {backend} kernels, {dtype} on {device}".format(**model.replica.execution())
    ranks = f", {job.rank.world_size} ranks" if job.rank.world_size > 1 else ""
    progress.note(f"{optimizer.trainable_parameters:,} trainable parameters; {how}{ranks}")

    return Trainer(
        config=settings.pick(TrainerConfig, resume_hint=f"Continue with: {job.resume_command}"),
        state=state,
        model=model,
        objective=validation.objective,
        source=source,
        schedule=schedule,
        optimizer=optimizer,
        validation=validation,
        checkpoints=checkpoints,
        save_adapter=writer.save_checkpoint,
        recorder=recorder,
        progress=progress,
    )


def _fixed_source(objective: Objective, data: TrainingData, schedule: Schedule) -> BatchSource:
    if objective.needs_reference:
        return PairsWithReference(data.train, data.validation, schedule)
    return ShuffledExamples(data.train, data.validation, schedule)


def _warn_of_untrained_tokens(model: Model, dataset: TokenizedDataset, job: Job, progress: Progress) -> None:
    tokenizer = job.pretrained.tokenizer
    token_ids = untrained_tokens(model.replica.engine, dataset.supervised_special_ids(tokenizer))
    if not token_ids:
        return
    tokens = tokenizer.convert_ids_to_tokens(token_ids)
    flags = " ".join(flag("--train-tokens", shlex.quote(token)) for token in tokens)
    progress.warn(
        f"The base model never learned {', '.join(tokens)}: its head cannot tell such a token from others, so LoRA "
        f"alone will not teach it to write one, or to stop on it. Train a new adapter with {flags}, or start "
        "from an instruction-tuned model."
    )
