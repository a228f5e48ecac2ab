"""Loads and measures the models that `optimize eval` needs: the adapter, its base model, and DPO's reference."""

import gc
import math
import sys
from functools import partial
from typing import Any, NamedTuple

from lora_ops.chat.prompts import Prompt
from lora_ops.choices import MetricName, ObjectiveName
from lora_ops.commands.frozen_model import load_frozen_model
from lora_ops.commands.requests import EvalRequest
from lora_ops.data.examples import Example
from lora_ops.evaluation.generation import Answer, GenerationEvaluator
from lora_ops.evaluation.loss import evaluate_loss
from lora_ops.evaluation.metrics import Score
from lora_ops.evaluation.reference import reference_log_probs, with_reference
from lora_ops.launch.objective import beta_for, recorded_objective, require_exact_log_probs
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.reference_adapter import reference_of
from lora_ops.model.local import LocalModel
from lora_ops.objectives import objective_class, samples_replies
from lora_ops.objectives.interface import Metrics
from lora_ops.training.memory_fit import Workload
from mlkit_core.errors import Failed
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

LARGEST_LOSS_WITH_PERPLEXITY = math.log(sys.float_info.max)


class Measurements(NamedTuple):
    """What was measured of one model."""

    loss_metrics: Metrics
    """These are the loss and the metrics that come with it. There are none if the data has no replies."""
    scores: dict[str, Score]
    answers: list[Answer]
    execution: dict[str, Any]

    def value(self, name: str) -> float | None:
        """Return a metric of either kind, or None if it was not measured."""
        return self.scores[name].value if name in self.scores else self.loss_metrics.get(name)

    def reply_fields(self, prefix: str = "") -> dict[str, Any]:
        """Return the fields of a result that describe the generated replies."""
        return {
            f"{prefix}metrics": {name: score.value for name, score in self.scores.items()},
            f"{prefix}intervals": {name: [score.low, score.high] for name, score in self.scores.items()},
            f"{prefix}cut_replies": sum(answer.is_cut for answer in self.answers) if self.answers else None,
        }


class Measurer:
    """Loads one model at a time. Each is given the same examples and prompts, in the adapter's chat template."""

    def __init__(
        self,
        request: EvalRequest,
        pretrained: Pretrained,
        objective: ObjectiveName,
        reply_metrics: list[MetricName],
        prompts: list[Prompt],
        progress: Progress,
    ) -> None:
        trained_with = recorded_objective(pretrained.recorded)
        # GRPO's beta weighs a KL term, and has nothing to do with the beta of a loss on pairs.
        recorded_beta = None if trained_with and samples_replies(trained_with) else pretrained.recorded.get("beta")
        beta = beta_for(request.beta, objective, progress, recorded_beta)
        self._objective_name = objective
        self._objective = objective_class(objective)(beta=beta or 0)
        self._hardware = choose_hardware(request.pick(HardwareConfig), pretrained.spec, pretrained.lora)
        self._generation = GenerationEvaluator(prompts, request.max_tokens, pretrained, progress)
        self._pretrained = pretrained
        self._reply_metrics = reply_metrics
        self._stream_weights = request.stream_weights
        self._progress = progress
        self._advance = partial(progress.advance, unit="batch")

    def with_loss_inputs(self, examples: list[Example]) -> list[Example]:
        """Return the examples with the reference model's log-probabilities, if the objective needs those."""
        if not self._objective.needs_reference:
            return examples
        trained_with = recorded_objective(self._pretrained.recorded)
        had_reference = trained_with is not None and objective_class(trained_with).needs_reference
        model = self._load(reference_of(self._pretrained, had_reference, self._progress), examples)
        return with_reference(examples, reference_log_probs(model, examples, self._advance))

    def measure(self, source: Pretrained, examples: list[Example]) -> Measurements:
        model = self._load(source, examples)
        loss_metrics = self._loss_metrics(model, examples) if examples else {}
        answers = []
        if self._reply_metrics:
            answers = self._generation.all_answers(model)
            self._warn_of_cut_replies(source, answers)
        execution = model.replica.execution() | {"peak_bytes": model.peak_bytes()}
        return Measurements(loss_metrics, self._generation.scores(self._reply_metrics, answers), answers, execution)

    def _loss_metrics(self, model: LocalModel, examples: list[Example]) -> Metrics:
        metrics = evaluate_loss(model, self._objective, examples, self._advance)
        loss = metrics["loss"]
        if not math.isfinite(loss):
            hint = f"Try {flag('--dtype', 'float32')}, and check the weights."
            raise Failed("non_finite_loss", "The loss is not finite.", hint)
        if self._objective.is_cross_entropy and loss < LARGEST_LOSS_WITH_PERPLEXITY:
            metrics["perplexity"] = math.exp(loss)
        return metrics

    def _warn_of_cut_replies(self, source: Pretrained, answers: list[Answer]) -> None:
        cut = sum(answer.is_cut for answer in answers)
        if not cut:
            return
        whose = "model's"
        if self._pretrained.adapter:
            whose = "adapter's" if source.adapter else "base model's"
        limit = flag("--max-tokens")
        self._progress.warn(f"{cut:,} of the {whose} {len(answers):,} replies reached the token limit ({limit}).")

    def _load(self, source: Pretrained, examples: list[Example]) -> LocalModel:
        gc.collect()  # The model before this one has reference cycles, so only this frees it.
        work = Workload(
            examples=examples,
            stream_weights=self._stream_weights,
            prompts=self._generation.prompts,
            reply_tokens=self._generation.max_tokens,
        )
        model = load_frozen_model(source, self._hardware, work, self._progress)
        report = model.replica.engine.report
        require_exact_log_probs(self._objective_name, report.path, report.path_reason)
        return model
