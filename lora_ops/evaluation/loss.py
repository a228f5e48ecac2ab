"""An objective's loss on a set of rows, taken a micro-batch at a time."""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lora_ops.data.examples import Example, sequences_of
from lora_ops.engine.frozen import resident_bytes
from lora_ops.engine.meter import PeakMeter
from lora_ops.engine.micro_batches import micro_batches, packed_tokens, sequence_log_probs
from lora_ops.failures import is_out_of_memory
from lora_ops.loading.assembly import LoadedModel
from lora_ops.objectives.interface import BatchSize, Objective

MicroBatches = Sequence[Sequence[Example]]
Figures = dict[str, float]
"""The loss, and the objective's other metrics."""
OnProgress = Callable[[int, int], None] | None
T = TypeVar("T")


def summed(parts: Iterable[Mapping[str, Tensor | float]]) -> Figures:
    totals: Figures = {}
    for part in parts:
        for name, value in part.items():
            totals[name] = totals.get(name, 0.0) + float(value)
    return totals


class LossEvaluator:
    def __init__(
        self, loaded: LoadedModel, objective: Objective, micro_batch_tokens: int, warn: Callable[[str], None]
    ) -> None:
        self.model, self.hardware, self.objective = loaded.model, loaded.hardware, objective
        self.micro_batch_tokens = micro_batch_tokens
        self.has_dropout = any(isinstance(each, nn.Dropout) and each.p for each in self.model.modules())
        self.meter = PeakMeter(self.hardware.device)
        self.warn = warn
        self._training: bool | None = None
        self._resident_bytes = resident_bytes(self.model)

    def evaluate(
        self, rows: Sequence[Example], on_progress: OnProgress = None, objective: Objective | None = None
    ) -> Figures:
        self.set_training(False)
        measure = partial(self.sum_figures, objective or self.objective, BatchSize.of(rows), on_progress)
        return self.retrying(lambda: measure(self.split(rows)), lambda: self.shrink_micro_batches(rows))

    def set_training(self, training: bool) -> None:
        if training != self._training:  # it walks the whole model
            self._training = self.model.train(training).training

    def split(self, rows: Sequence[Example]) -> MicroBatches:
        # Only the fused path gains by packing rows, and a model's own forward might let them see each other.
        max_tokens = self.micro_batch_tokens if self.model.mlkit_report.path == "fused" else 0
        items = self.objective.items(
            sorted(rows, key=len, reverse=True)
        )  # a row's items share a prefix: keep them near
        return list(micro_batches(items, max_tokens, sharing=not self.has_dropout))

    def tokens_in(self, group: Sequence[Example]) -> int:
        return packed_tokens(group, sharing=not self.has_dropout)

    def shares(self, objective: Objective, group: Sequence[Example], whole: BatchSize) -> dict[str, Tensor]:
        return objective.shares(group, sequence_log_probs(self.model, sequences_of(group)), whole)

    def sum_figures(
        self, objective: Objective, whole: BatchSize, on_progress: OnProgress, groups: MicroBatches
    ) -> Figures:
        parts = []
        for done, group in enumerate(groups, start=1):
            with torch.no_grad(), self.meter.watching(self.tokens_in(group)):
                parts.append(self.shares(objective, group, whole))
            if on_progress:
                on_progress(done, len(groups))
        return summed(parts)

    def retrying(self, work: Callable[[], T], save_memory: Callable[[], str | None]) -> T:
        """Do `work`, and again each time that it runs out of memory and `save_memory` names a change it has made."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or not (change := save_memory()):
                    raise
            # Only here, outside the handler, has the traceback let go of the failed pass's tensors.
            gc.collect()
            if self.hardware.device.type == "cuda":
                torch.cuda.empty_cache()
            self.warn(f"The device ran out of memory, so mlkit tries again, and goes on, with {change}.")

    def shrink_micro_batches(self, rows: Sequence[Example], at_least: int = 1) -> str | None:
        """Halve the largest micro-batch that has several rows, unless that would leave it below `at_least` tokens."""
        halved = max((self.tokens_in(group) // 2 for group in self.split(rows) if len(group) > 1), default=0)
        if halved < at_least:
            return None
        self.micro_batch_tokens = halved
        return f"micro-batches of {halved:,} tokens or one row"

    def peak_bytes(self, optimizer_bytes: int = 0) -> int:
        return self.meter.peak_bytes(self._resident_bytes + optimizer_bytes)

    def execution(self) -> dict[str, Any]:
        """What ran, under the names that results give it."""
        names = ("path", "path_reason", "backend", "backend_reason", "autograd_blocks")
        return self.hardware.described() | {name: getattr(self.model.mlkit_report, name) for name in names}
