"""Sets a run up, and wraps it up. The loop between is in `loop.py`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime

from lora_ops.data.dataset import Dataset, fingerprint, load_dataset
from lora_ops.data.examples import Example
from lora_ops.loading.assembly import assemble
from lora_ops.loading.hardware import Hardware
from lora_ops.memory.footprint import Saving
from lora_ops.ranks import broadcast
from lora_ops.requests import TrainSettings
from lora_ops.results import TrainResult
from lora_ops.training.artifacts import Artifacts, stop_also_on
from lora_ops.training.batches import count_supervised, count_tokens
from lora_ops.training.fitting import fit_run
from lora_ops.training.job import Job
from lora_ops.training.leader import leading
from lora_ops.training.loop import Loop
from lora_ops.training.optimizer import Optimizer
from lora_ops.training.parallel import ParallelRunner
from lora_ops.training.runner import Runner
from lora_ops.training.schedule import Schedule, hold_out
from lora_ops.training.state import TrainingState
from mlkit_core.errors import BadInput, Interrupted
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
        job = self._job
        state = job.resumed or TrainingState(task_id=job.task_id, settings={}, started=datetime.now())
        dataset, rows, held_out = self._load_data(state.started)
        hardware = self._hardware.for_checkpoint(job.pretrained, job.settings, plain_lora=not job.settings.dora)
        resolved = hardware.described() | {"device": job.settings.device, "max_length": dataset.max_length}
        settings = job.settings.model_copy(update=resolved)
        state.data_fingerprint = _unchanged("data", state.data_fingerprint, fingerprint(rows) + fingerprint(held_out))
        state.settings = settings.model_dump(mode="json")
        with self._running(settings, hardware, state, rows) as runner:
            stop_also_on(runner.model.generation_config, dataset.stop_token_ids)
            artifacts = self._train(runner, settings, state, rows, held_out)
        return self._result(state, runner, artifacts, dataset)

    @contextmanager
    def _running(
        self, settings: TrainSettings, hardware: Hardware, state: TrainingState, rows: list[Example]
    ) -> Iterator[Runner]:
        """The loaded model, on every rank if there are several."""
        pretrained, place = self._job.pretrained, self._job.place
        fit = fit_run(pretrained, settings, hardware, rows, place)
        tokens = min(state.micro_batch_tokens or fit.micro_batch_tokens, fit.micro_batch_tokens)
        state.micro_batch_tokens = tokens
        with leading(place, hardware.device.type) if place.ranks > 1 else nullcontext():
            if place.ranks > 1:
                broadcast((settings, pretrained.trust_remote_code, tokens, fit.memory_limit))
            model, hardware, weights = assemble(pretrained, settings, hardware, fit.memory_limit)
            state.model_fingerprint = _unchanged("model", state.model_fingerprint, weights)
            if place.ranks == 1:
                yield Runner(model, hardware, tokens)
                return
            try:
                yield ParallelRunner(model, hardware, tokens, settings.shard)
            except Interrupted as stop:
                if stop.code == "stopped":  # between steps, where the others wait for an order
                    broadcast(None)
                raise
            broadcast(None)

    def _train(
        self,
        runner: Runner,
        settings: TrainSettings,
        state: TrainingState,
        rows: list[Example],
        held_out: list[Example],
    ) -> Artifacts:
        job, progress, model = self._job, self._progress, runner.model
        optimizer, schedule = Optimizer(model, settings, runner.hardware), Schedule(rows, settings)
        artifacts = Artifacts(job.output, job.task_id, optimizer)
        self._recorder.start_at(state.step, schedule.total_steps, state.settings)
        if job.resumed:
            artifacts.restore_checkpoint(state)
            progress.note(f"Resuming after step {state.step:,}")
        count = sum(parameter.numel() for parameter in optimizer.parameters.values())
        how = "{path} path, {backend} kernels, {dtype} on {device}".format(**runner.execution())
        progress.note(f"{count:,} trainable parameters; {how}" + f", {job.place.ranks} ranks" * (job.place.ranks > 1))

        with progress.graceful_stop():
            Loop(job, state, schedule, held_out, runner, optimizer, artifacts, self._recorder, progress).run()
            artifacts.publish(model, job.pretrained.tokenizer, settings)
        return artifacts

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
            memory=Saving(kept or 0, state.offloaded).name(runner.model.mlkit_report.layers),
            ranks=self._job.place.ranks,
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
