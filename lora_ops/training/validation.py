"""Measures a model on a run's validation data, and says which of two results is the better."""

from dataclasses import dataclass

from lora_ops.evaluation.function_names import short_name
from lora_ops.evaluation.generation import GenerationEvaluator
from lora_ops.evaluation.metrics import as_text
from lora_ops.evaluation.scoring import Scorer
from lora_ops.model.interface import Model
from lora_ops.objectives.interface import Objective
from lora_ops.training.batches import BatchSource
from lora_ops.training.state import ValidationResult
from mlkit_core.progress import Progress

KEPT_REPLIES = 3


@dataclass(frozen=True)
class Validation:
    source: BatchSource
    objective: Objective
    scorer: Scorer
    """This scores generated replies. If it has no scores, only the objective is measured."""
    generation: GenerationEvaluator

    @property
    def reply_metrics(self) -> list[str]:
        """Return the names under which the scores are reported."""
        return list(map(short_name, self.scorer.names))

    @property
    def has_examples(self) -> bool:
        return self.source.has_validation

    @property
    def deciding_metric(self) -> str:
        return self.reply_metrics[0] if self.reply_metrics else self.objective.main_metric

    def measure(self, model: Model, step: int, progress: Progress) -> ValidationResult:
        result = self.source.validate(model, self.objective, step, progress)
        if self.reply_metrics:
            answers = self.generation.all_answers(model, shows_progress=False)
            scores = self.scorer.score(self.generation.prompts, answers, step)
            result.metrics |= {name: tally.score().value for name, tally in scores.tallies.items()}
            result.cut_replies = sum(answer.is_cut for answer in answers)
            result.replies = [as_text(answer.reply) for answer in answers[:KEPT_REPLIES]]
        return result

    def is_better(self, new: ValidationResult, old: ValidationResult) -> bool:
        """Compare by the first reply metric. Where that ties, or there is none, the objective's own metric decides."""
        name = self.deciding_metric
        if new.metrics[name] == old.metrics[name]:
            name = self.objective.main_metric
        return self.gain(name, new, old) > 0

    def gain(self, name: str, new: ValidationResult, old: ValidationResult) -> float:
        """Return how much better a metric is in the new result than in the old one."""
        higher_is_better = name in self.reply_metrics or self.objective.higher_is_better
        change = new.metrics[name] - old.metrics[name]
        return change if higher_is_better else -change
