"""Sets a run up, and wraps it up. The loop between is in `loop.py`."""

from datetime import datetime
from typing import Any

from lora_ops.backprop.patch import optimize_model
from lora_ops.data.dataset import Dataset, fingerprint, load_dataset
from lora_ops.data.examples import Example
from lora_ops.results import TrainResult
from lora_ops.training.artifacts import Artifacts, stop_also_on
from lora_ops.training.batches import count_supervised, count_tokens
from lora_ops.training.fitting import fitting_tokens
from lora_ops.training.hardware import Hardware
from lora_ops.training.job import Job
from lora_ops.training.loading import (
    add_new_adapter,
    build_skeleton,
    frozen_fingerprint,
    load_adapter,
    load_base,
    lora_config,
)
from lora_ops.training.loop import Loop
from lora_ops.training.optimizer import Optimizer
from lora_ops.training.runner import Runner
from lora_ops.training.schedule import Schedule, hold_out
from lora_ops.training.state import TrainingState
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.store.runs import RunRecorder
from mlkit_core.units import counted


class TrainingRun:
    def __init__(self, job: Job, hardware: Hardware, recorder: RunRecorder, progress: Progress) -> None:
        self._job = job
        self._hardware = hardware
        self._recorder = recorder
        self._progress = progress

    def execute(self) -> TrainResult:
        job, progress = self._job, self._progress
        state = job.resumed or TrainingState(task_id=job.task_id, settings={}, started=datetime.now())
        dataset, rows, held_out = self._load_data(state.started)
        settings = job.settings.model_copy(
            update={"dtype": self._hardware.dtype_name, "max_length": dataset.max_length}
        )
        state.data_fingerprint = _unchanged("data", state.data_fingerprint, fingerprint(rows) + fingerprint(held_out))
        state.settings = settings.model_dump(mode="json")

        model = self._load_model()
        state.model_fingerprint = _unchanged("model", state.model_fingerprint, frozen_fingerprint(model))
        stop_also_on(model.generation_config, dataset.stop_token_ids)
        fitting = fitting_tokens(model, max(map(len, rows)))
        state.micro_batch_tokens = min(state.micro_batch_tokens or fitting, fitting)
        runner = Runner(model, self._hardware, state.micro_batch_tokens)
        optimizer, schedule = Optimizer(model, settings, self._hardware), Schedule(rows, settings)
        artifacts = Artifacts(job.output, job.task_id, optimizer)
        self._recorder.start_at(state.step, schedule.total_steps, state.settings)
        if job.resumed:
            artifacts.restore_checkpoint(state)
            progress.note(f"Resuming after step {state.step:,}")
        progress.note(
            "{count:,} trainable parameters; {path} path, {backend} kernels, {dtype} on {device}".format(
                count=sum(parameter.numel() for parameter in optimizer.parameters.values()), **runner.execution()
            )
        )

        with progress.graceful_stop():
            Loop(job, state, schedule, held_out, runner, optimizer, artifacts, self._recorder, progress).run()
            artifacts.publish(model, job.pretrained.tokenizer, settings)
        return self._result(state, runner, artifacts, dataset)

    def _load_data(self, now: datetime) -> tuple[Dataset, list[Example], list[Example]]:
        """The training data, with the held-out file's warnings added; the rows to train on; the held-out rows."""
        settings, pretrained = self._job.settings, self._job.pretrained
        assert settings.data is not None
        dataset = load_dataset(settings.data, settings, pretrained, self._progress, now)
        rows: list[Example] = dataset.examples
        held_out: list[Example] = []
        if settings.eval_fraction:
            rows, held_out = hold_out(rows, settings.eval_fraction, settings.seed)
        elif settings.eval_data:
            other = load_dataset(settings.eval_data, settings, pretrained, self._progress, now)
            held_out = other.examples
            dataset.warnings += [warning for warning in other.warnings if warning not in dataset.warnings]
        self._progress.note(
            f"{counted(len(rows), 'row')}, {count_tokens(rows):,} tokens, {count_supervised(rows):,} supervised"
            + (f"; {counted(len(held_out), 'row')} held out" if held_out else "")
        )
        return dataset, rows, held_out

    def _load_model(self) -> Any:
        settings, pretrained = self._job.settings, self._job.pretrained
        config = None if pretrained.adapter else lora_config(build_skeleton(pretrained), settings)
        base = load_base(pretrained, self._hardware, settings.memory_limit)
        if pretrained.adapter:
            model = load_adapter(base, pretrained.adapter, trainable=True)
        else:
            model = add_new_adapter(base, config, settings.seed)
        return optimize_model(model, settings.memory, backend=settings.backend, memory_limit=settings.memory_limit)

    def _result(self, state: TrainingState, runner: Runner, artifacts: Artifacts, dataset: Dataset) -> TrainResult:
        kept, best = state.fewest_kept_layers, artifacts.best
        return TrainResult(
            task_id=state.task_id,
            status="completed",
            adapter=str(self._job.output),
            steps=state.step,
            tokens=state.tokens,
            train_seconds=round(state.seconds, 3),
            first_loss=state.first_loss,
            final_loss=state.last_loss,
            eval_loss=best.loss if best else None,
            best_step=best.step if best else None,
            memory="keep" if kept == runner.model.mlkit_report.layers else "mixed" if kept else "recompute",
            kept_layers=kept,
            peak_bytes=state.peak_bytes,
            **runner.execution(),
            **dataset.counts(),
        )


def _unchanged(what: str, before: str, now: str) -> str:
    if before and before != now:
        hint = "Restore it as it was, or begin again with --overwrite."
        raise BadInput(f"{what}_changed", f"The {what} is not the same as when the run began.", hint)
    return now
