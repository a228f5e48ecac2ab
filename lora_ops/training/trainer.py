"""The training loop. It is given its model, its objective and its batches, and knows none of them by name."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from lora_ops.data.examples import Example, count_tokens
from lora_ops.model.interface import Model
from lora_ops.objectives.interface import Metrics, Objective
from lora_ops.training.batches import BatchSource
from lora_ops.training.checkpoints import Checkpoints
from lora_ops.training.optimizer import Optimizer
from lora_ops.training.schedule import Schedule
from lora_ops.training.state import TrainingState, ValidationResult
from lora_ops.training.validation import Validation
from mlkit_core.errors import Failed, Interrupted, MlkitError
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.units import counted

CHECKPOINT_SECONDS = 300
FLOAT16_OVERFLOW_TRIES = 24
_ALSO_SHOWN = ("reply_tokens",)
"""Progress shows these after the objective's main metric, if a step has them."""
_ERRORS_WITHOUT_NEW_CHECKPOINT = ("stopped", "cancelled", "non_finite_loss")
"""A stopped run has just saved one, a cancelled one has not begun, and a diverged one must keep its last good one."""


@dataclass(frozen=True)
class TrainerConfig:
    eval_every: int | None
    patience: int | None
    checkpoint_every: int | None
    resume_hint: str
    """This sentence tells the user how to continue the run."""


class _Position(NamedTuple):
    """How far the run had come at some moment."""

    time: float
    step: int
    tokens: int


@dataclass(kw_only=True)
class Trainer:
    config: TrainerConfig
    state: TrainingState
    model: Model
    objective: Objective
    source: BatchSource
    schedule: Schedule
    optimizer: Optimizer
    validation: Validation
    checkpoints: Checkpoints
    save_adapter: Callable[[], None]
    """This is called after each checkpoint, to write its weights as an adapter that other commands can load."""
    recorder: RunRecorder
    progress: Progress
    _saved_at: float = field(init=False)
    _start: _Position = field(init=False)
    """This process took its first step from here. A resumed run's speed is measured from it."""

    def prepare(self) -> None:
        """Let the batch source do its work before the first step, such as DPO's reference pass."""
        started = time.perf_counter()
        with self._saving_on_failure():
            self.source.prepare(self.model, self.progress)
        self.state.seconds += time.perf_counter() - started

    def train(self) -> None:
        """Take the steps that are left, with their validations and checkpoints."""
        # Save now, so that the run can be resumed, and so that a full disk is noticed before training.
        self._save()
        with self._saving_on_failure():
            self._take_steps()

    def _take_steps(self) -> None:
        state = self.state
        total_steps = self.schedule.total_steps
        # This is the validation before the first step, or one that was cut off when the run last stopped.
        self._validate_if_due()
        self._start = self._position()
        while state.step < total_steps and not self._is_out_of_patience():
            if self.progress.should_stop():
                self._stop()
            metrics = self._step()
            shown = {name: metrics[name] for name in (self.objective.main_metric, *_ALSO_SHOWN) if name in metrics}
            self.progress.advance(state.step, total_steps, "step", **shown)
            self._validate_if_due()
            self._record_memory()
            if state.step < total_steps and self._is_checkpoint_due():
                self._save()
        if state.step < total_steps:
            self.progress.note(f"Stopping early: no improvement in {counted(self.config.patience or 0, 'validation')}")
        self._require_finite_weights()

    def _step(self) -> Metrics:
        """Take one optimizer step, record it, and return its metrics."""
        state = self.state
        started = time.perf_counter()
        try:
            examples, source_metrics = self.source.batch(state.step, self.model)
        except Interrupted:
            self._stop()
        metrics = self._update_weights(examples) | source_metrics

        state.step += 1
        state.tokens += count_tokens(examples)
        state.seconds += time.perf_counter() - started
        state.last_loss = metrics["loss"]
        state.last_metrics = source_metrics
        if state.step == 1:
            state.first_loss = metrics["loss"]

        self.recorder.report(state.step, _as_series(metrics, "train"), self._speed())
        self._require_finite(math.isfinite(metrics["loss"]), "The loss")
        self._require_finite(math.isfinite(metrics["grad_norm"]), "The gradient")
        return metrics

    def _update_weights(self, examples: Sequence[Example]) -> Metrics:
        """Compute the gradient and apply it.

        In float16 an overflow lowers the loss scale and leaves the weights alone, so the step is then taken again.
        A step without examples has a gradient of zero, and AdamW's momentum still moves the weights.
        """
        learning_rate = self.schedule.learning_rate(self.state.step)
        seed = self.schedule.dropout_seed(self.state.step)
        tries = FLOAT16_OVERFLOW_TRIES if self.optimizer.scales_loss else 1
        for _ in range(tries):
            loss_scale = self.optimizer.loss_scale()
            metrics = {"loss": 0.0}
            if examples:
                metrics = self.model.forward_backward(examples, self.objective, loss_scale=loss_scale, seed=seed)
            grad_norm = self.optimizer.step(learning_rate)
            has_overflowed = math.isfinite(metrics["loss"]) and not math.isfinite(grad_norm)
            if not has_overflowed:
                break
        return metrics | {"learning_rate": learning_rate, "grad_norm": grad_norm}

    def _position(self) -> _Position:
        return _Position(time.perf_counter(), self.state.step, self.state.tokens)

    def _speed(self) -> tuple[float, float]:
        """Return this process's seconds per step and tokens per second."""
        now = self._position()
        seconds = now.time - self._start.time
        return seconds / (now.step - self._start.step), (now.tokens - self._start.tokens) / seconds

    @property
    def _validation_interval(self) -> int:
        return self.config.eval_every or self.schedule.steps_per_epoch

    def _is_validation_due(self) -> bool:
        step = self.state.step
        last = self.state.last_validated
        if not self.validation.has_examples or (last and last.step == step):
            return False
        return step % self._validation_interval == 0 or step == self.schedule.total_steps

    def _validate_if_due(self) -> None:
        if not self._is_validation_due():
            return
        state = self.state
        try:
            result = self.validation.measure(self.model, state.step, self.progress)
        except Interrupted:
            self._stop()
        result.functions_version = state.functions_version
        self.recorder.report(state.step, _as_series(result.metrics, "val"))
        name = self.objective.main_metric
        self._require_finite(math.isfinite(result.metrics[name]), f"The validation {name}")

        if state.step == 0:
            state.first_validated = result
        elif state.best is None or self.validation.is_better(result, state.best):
            self.checkpoints.keep_as_best(result)
        state.last_validated = result
        self.progress.note(_describe(result))

    def _is_out_of_patience(self) -> bool:
        best = self.state.best
        last = self.state.last_validated
        if not self.config.patience or not best or not last:
            return False
        return last.step - best.step >= self.config.patience * self._validation_interval

    def _record_memory(self) -> None:
        """Keep in the state the peak so far, and the measures that were needed to stay within memory."""
        state = self.state
        replica = self.model.replica
        policy = replica.engine.policy.lowest_memory_policy
        state.peak_bytes = max(state.peak_bytes, self.model.peak_bytes(self.optimizer.state_bytes()))
        state.micro_batch_tokens = replica.batcher.limits.micro_batch_tokens
        state.offloaded |= policy.offload
        if state.fewest_kept_layers is None or policy.kept_layers < state.fewest_kept_layers:
            state.fewest_kept_layers = policy.kept_layers

    def _is_checkpoint_due(self) -> bool:
        if self.config.checkpoint_every:
            return self.state.step % self.config.checkpoint_every == 0
        return time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS

    def _save(self) -> None:
        self._require_finite_weights()
        self.checkpoints.save()
        self.save_adapter()
        self._saved_at = time.monotonic()

    def _stop(self) -> NoReturn:
        self._save()
        message = f"Stopped after step {self.state.step:,} of {self.schedule.total_steps:,}, with a checkpoint."
        raise Interrupted("stopped", message, self.config.resume_hint)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Leave a checkpoint if the block fails, unless the run was stopped on purpose or has diverged."""
        try:
            yield
        except Exception as error:
            if isinstance(error, MlkitError) and error.code in _ERRORS_WITHOUT_NEW_CHECKPOINT:
                raise
            with suppress(Exception):  # The first error is the one to report.
                self._save()
            how_to_resume = f"The run has a checkpoint. {self.config.resume_hint}"
            if isinstance(error, MlkitError) and error.code == "function_failed":  # Resuming is its very remedy.
                error.hint += f" {how_to_resume}"
            else:
                self.progress.show(how_to_resume, "info")
            raise

    def _require_finite_weights(self) -> None:
        self._require_finite(self.optimizer.has_finite_weights(), "The adapter")

    def _require_finite(self, is_finite: bool, what: str) -> None:
        if is_finite:
            return
        hint = f"Train again with a lower {flag('--lr')}"
        if self.optimizer.scales_loss:
            hint += f", or with {flag('--dtype', 'bfloat16')} or float32"
        message = f"{what} is not finite at step {self.state.step:,}, so no adapter was written."
        raise Failed("non_finite_loss", message, f"{hint}.")


def _as_series(metrics: Metrics, variant: str) -> dict[tuple[str, str], float]:
    """Key the metrics as the run's history does, such as ("loss", "train")."""
    return {(name, variant): value for name, value in metrics.items()}


def _describe(result: ValidationResult) -> str:
    values = ", ".join(
        f"{name if '.' in name else name.replace('_', ' ')} {value:.4f}" for name, value in result.metrics.items()
    )
    line = f"Step {result.step:,}: validation {values}"
    if result.cut_replies:
        line += f"; {result.cut_replies:,} of the replies reached the token limit"
    return line
