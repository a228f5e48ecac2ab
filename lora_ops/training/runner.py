"""A model that takes rows: their loss, with or without gradients, and what that cost."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.backprop.frozen import resident_bytes
from lora_ops.data.examples import Example
from lora_ops.loading.hardware import Hardware
from lora_ops.memory.footprint import Saving
from lora_ops.training.batches import count_supervised, loss_share, micro_batches, packed_tokens
from lora_ops.training.meter import Meter

Groups = Sequence[Sequence[Example]]


class Runner:
    def __init__(self, model: Any, hardware: Hardware, micro_batch_tokens: int) -> None:
        self.model = model
        self.hardware = hardware
        self.least_saving = Saving(model.mlkit_report.layers)
        # Only the fused path gains by packing rows, and a model's own forward might let them see each other.
        self._micro_batch_tokens = micro_batch_tokens if model.mlkit_report.path == "fused" else 0
        self._shares_prefixes = not any(isinstance(each, nn.Dropout) and each.p for each in model.modules())
        self._resident_bytes = resident_bytes(model)
        self._meter = Meter(hardware.device)

    def backpropagate(self, rows: Sequence[Example], scale: Callable[[Tensor], Tensor]) -> float:
        """Add the gradient of the rows' loss per supervised token, times `scale`, and return that loss."""
        self.model.train()
        return self.differentiate(self.split(rows), count_supervised(rows), scale)

    def evaluate(self, rows: Sequence[Example], on_progress: Callable[[int, int], None] | None = None) -> float:
        self.model.eval()
        return self.score(self.split(rows), count_supervised(rows), on_progress)

    def split(self, rows: Sequence[Example]) -> Groups:
        return list(micro_batches(rows, self._micro_batch_tokens, self._shares_prefixes))

    def differentiate(self, groups: Groups, supervised: int, scale: Callable[[Tensor], Tensor]) -> float:
        total = torch.zeros((), device=self.hardware.device)
        for group in groups:
            with self._meter.watching(packed_tokens(group, self._shares_prefixes)):
                share = loss_share(self.model, group, supervised)
                scale(share).backward()
                share = share.detach()  # frees the graph, and with it what was offloaded
            total += share
            self.note_savings([Saving(self.model.mlkit_report.kept_layers, self.model.mlkit_report.offloaded)])
        return float(total)

    def score(self, groups: Groups, supervised: int, on_progress: Callable[[int, int], None] | None = None) -> float:
        total = 0.0
        for done, group in enumerate(groups, start=1):
            with torch.no_grad(), self._meter.watching(packed_tokens(group, self._shares_prefixes)):
                total += float(loss_share(self.model, group, supervised))
            if on_progress:
                on_progress(done, len(groups))
        return total

    def note_savings(self, savings: Iterable[Saving]) -> None:
        self.least_saving = min(
            self.least_saving, *savings, key=lambda saving: (saving.kept_layers, not saving.offload)
        )

    def peak_bytes(self, optimizer_bytes: int = 0) -> int:
        return self._meter.peak_bytes(self._resident_bytes + optimizer_bytes)

    def execution(self) -> dict[str, Any]:
        """The fields of `results.Execution`, but for the peak."""
        names = ("path", "path_reason", "backend", "backend_reason")
        return self.hardware.described() | {name: getattr(self.model.mlkit_report, name) for name in names}
