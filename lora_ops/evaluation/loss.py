"""An objective's loss on a set of rows, taken a micro-batch at a time."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lora_ops.data.examples import Example, sequences_of
from lora_ops.engine.frozen import resident_bytes
from lora_ops.engine.meter import PeakMeter
from lora_ops.engine.micro_batches import micro_batches, packed_tokens, sequence_log_probs
from lora_ops.failures import is_out_of_memory
from lora_ops.loading.assembly import LoadedModel
from lora_ops.objectives.interface import Objective

MicroBatches = Sequence[Sequence[Example]]
T = TypeVar("T")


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

    def evaluate(self, rows: Sequence[Example], on_progress: Callable[[int, int], None] | None = None) -> float:
        self.set_training(False)
        weight = self.objective.weight(rows)
        return self.retrying(
            lambda: self.sum_losses(self.split(rows), weight, on_progress), lambda: self.shrink_micro_batches(rows)
        )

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

    def loss_share(self, group: Sequence[Example], weight: int) -> Tensor:
        """`weight` is that of all the rows, so that the micro-batches' shares add up to their loss."""
        return self.objective.loss(group, sequence_log_probs(self.model, sequences_of(group))) / weight

    def sum_losses(
        self, groups: MicroBatches, weight: int, on_progress: Callable[[int, int], None] | None = None
    ) -> float:
        total = 0.0
        for done, group in enumerate(groups, start=1):
            with torch.no_grad(), self.meter.watching(self.tokens_in(group)):
                total += float(self.loss_share(group, weight))
            if on_progress:
                on_progress(done, len(groups))
        return total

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
