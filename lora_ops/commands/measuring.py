"""Loads and measures the models that `optimize eval` needs: the adapter, the one to compare, and DPO's reference."""

import gc
import math
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from lora_ops.choices import ObjectiveName
from lora_ops.commands.eval_data import Subject
from lora_ops.commands.frozen_model import load_frozen_model
from lora_ops.data.examples import Example
from lora_ops.evaluation.generation import Answer, Drawing, GenerationEvaluator
from lora_ops.evaluation.intervals import Score, Tally
from lora_ops.evaluation.loss import RowLoss, mean_loss, row_losses
from lora_ops.evaluation.reference import reference_log_probs, with_reference
from lora_ops.evaluation.scoring import Scorer, Scores
from lora_ops.launch.objective import recorded_objective, require_exact_log_probs
from lora_ops.loading.feature_stores import FeatureFolder, features_on_disk
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.reference_adapter import reference_of
from lora_ops.model.local import LocalModel
from lora_ops.objectives import objective_class
from lora_ops.objectives.interface import Metrics
from lora_ops.training.memory_fit import Workload
from mlkit_core.errors import Failed
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

LARGEST_LOSS_WITH_PERPLEXITY = math.log(sys.float_info.max)


class Measurements:
    """What was measured of one model."""

    def __init__(
        self,
        loss_metrics: Metrics,
        losses: list[RowLoss],
        scores: Scores,
        answers: list[Answer],
        execution: dict[str, Any],
    ) -> None:
        self.loss_metrics = loss_metrics
        """These are the loss and the metrics that come with it. There are none if the data has no replies."""
        self.row_losses = losses
        self.scores = scores
        self.answers = answers
        self.execution = execution
        self._by_metric = {name: tally.score() for name, tally in scores.tallies.items()}

    def value(self, name: str) -> float | None:
        """Return a metric of either kind, or a pass@k written as METRIC@K. Return None if it was not measured."""
        metric, _, k = name.partition("@")
        if k:
            return self.scores.pass_at_k.get(metric, {}).get(k)
        return self._by_metric[name].value if name in self._by_metric else self.loss_metrics.get(name)

    def reply_fields(self, prefix: str = "") -> dict[str, Any]:
        """Return the fields of a result that describe the generated replies."""
        return {
            f"{prefix}metrics": {name: score.value for name, score in self._by_metric.items()},
            f"{prefix}intervals": {name: [score.low, score.high] for name, score in self._by_metric.items()},
            f"{prefix}pass_at_k": self.scores.pass_at_k,
            f"{prefix}cut_replies": sum(answer.is_cut for answer in self.answers) if self.answers else None,
        }

    def differences_from(self, other: "Measurements", compares_loss: bool) -> dict[str, Score]:
        """Return the paired difference in each score, and if it is wanted in the loss, from another model's."""
        pairs = {name: (tally, other.scores.tallies[name]) for name, tally in self.scores.tallies.items()}
        if compares_loss and self.row_losses and other.row_losses:
            pairs = {"loss": (self._loss_tally, other._loss_tally), **pairs}
        differences = {name: ours.minus(theirs) for name, (ours, theirs) in pairs.items()}
        return {name: difference for name, difference in differences.items() if difference}

    @property
    def _loss_tally(self) -> Tally:
        return Tally(np.array([(loss.value * loss.weight, loss.weight) for loss in self.row_losses]))


class Measurer:
    """Loads one model at a time. Each is given the same examples and prompts, in the adapter's chat template."""

    def __init__(
        self, subject: Subject, objective: ObjectiveName, beta: float | None, scorer: Scorer, progress: Progress
    ) -> None:
        request, pretrained, dataset, prompts = subject
        assert isinstance(pretrained, Pretrained)
        self._objective_name = objective
        self._objective = objective_class(objective)(beta=beta or 0)
        self._hardware = choose_hardware(request.pick(HardwareConfig), pretrained.spec, pretrained.lora)
        self._generation = GenerationEvaluator(prompts, request.max_tokens, pretrained, progress, request.pick(Drawing))
        self._pretrained = pretrained
        self._scorer = scorer
        self._stream_weights = request.stream_weights
        self._progress = progress
        self._advance = partial(progress.advance, unit="batch")
        self._images = dataset.images
        self._image_features: FeatureFolder | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        """Compute the features of the images, which all the models share."""
        on_disk = features_on_disk(self._images, self._pretrained, self._hardware, self._progress)
        self._image_features = self._stack.enter_context(on_disk)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def with_loss_inputs(self, examples: list[Example]) -> list[Example]:
        """Return the examples with the reference model's log-probabilities, if the objective needs those."""
        if not self._objective.needs_reference:
            return examples
        trained_with = recorded_objective(self._pretrained.recorded)
        had_reference = trained_with is not None and objective_class(trained_with).needs_reference
        model = self._load(reference_of(self._pretrained, had_reference, self._progress), examples)
        return with_reference(examples, reference_log_probs(model, examples, self._advance))

    def measure(self, examples: list[Example], whose: str, with_adapter: bool = True) -> Measurements:
        """Measure the model, whose replies a warning calls `whose`, as in "the base model's"."""
        model = self._load(self._pretrained if with_adapter else replace(self._pretrained, adapter=None), examples)
        loss_metrics, losses = self._losses(model, examples) if examples else ({}, [])
        answers = []
        if self._scorer.names:
            answers = self._generation.all_answers(model)
            warn_of_cut_replies(whose, answers, self._progress)
        scores = self._scorer.score(self._generation.prompts, answers)
        execution = model.replica.execution() | {"peak_bytes": model.peak_bytes()}
        return Measurements(loss_metrics, losses, scores, answers, execution)

    def _losses(self, model: LocalModel, examples: list[Example]) -> tuple[Metrics, list[RowLoss]]:
        log_probs = model.log_probs(examples, self._advance)
        metrics = mean_loss(self._objective, examples, log_probs)
        loss = metrics["loss"]
        if not math.isfinite(loss):
            hint = f"Try {flag('--dtype', 'float32')}, and check the weights."
            raise Failed("non_finite_loss", "The loss is not finite.", hint)
        if self._objective.is_cross_entropy and loss < LARGEST_LOSS_WITH_PERPLEXITY:
            metrics["perplexity"] = math.exp(loss)
        return metrics, row_losses(self._objective, examples, log_probs)

    def _load(self, source: Pretrained, examples: list[Example]) -> LocalModel:
        gc.collect()  # The model before this one has reference cycles, so only this frees it.
        work = Workload(
            examples=examples,
            stream_weights=self._stream_weights,
            prompts=self._generation.prompts,
            reply_tokens=self._generation.max_tokens,
            samples=self._generation.drawing.samples,
        )
        model = load_frozen_model(source, self._hardware, work, self._image_features, self._progress)
        report = model.replica.engine.report
        require_exact_log_probs(self._objective_name, report.path, report.path_reason)
        return model


def warn_of_cut_replies(whose: str, answers: list[Answer], progress: Progress) -> None:
    if cut := sum(answer.is_cut for answer in answers):
        progress.warn(f"{cut:,} of {whose} {len(answers):,} replies reached the token limit ({flag('--max-tokens')}).")
