"""The reference model's log-probabilities, which DPO measures its rewards from."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.evaluation.loss import LossEvaluator, OnProgress
from lora_ops.objectives.preference import LogProbs


def reference_log_probs(evaluator: LossEvaluator, pairs: Sequence[Example], on_progress: OnProgress) -> Tensor:
    """(pairs, 2), from the evaluator's model as it is now."""
    numbered = [replace(pair, place=str(number)) for number, pair in enumerate(pairs)]
    found = evaluator.evaluate(numbered, on_progress, LogProbs())
    values = [[found[f"{pair.place} {reply}"] for reply in ("chosen", "rejected")] for pair in numbered]
    return torch.tensor(values, dtype=torch.float32)


def with_reference(pairs: Sequence[Example], log_probs: Tensor) -> list[Example]:
    return [replace(pair, reference=tuple(values)) for pair, values in zip(pairs, log_probs.tolist(), strict=True)]
