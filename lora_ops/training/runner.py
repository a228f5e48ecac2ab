"""A model that takes rows: their loss, with or without gradients, and what that cost."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.training.batches import count_supervised, count_tokens, loss_share, micro_batches
from lora_ops.training.hardware import Hardware
from lora_ops.training.meter import Meter


class Runner:
    def __init__(self, model: Any, hardware: Hardware, micro_batch_tokens: int) -> None:
        self.model = model
        self.hardware = hardware
        self.micro_batch_tokens = micro_batch_tokens
        self.fewest_kept_layers: int = model.mlkit_report.layers
        self._meter = Meter(hardware.device)

    def backpropagate(self, rows: Sequence[Example], scale: Callable[[Tensor], Tensor]) -> float:
        """Add the gradient of the rows' loss per supervised token, times `scale`, and return that loss."""
        self.model.train()
        supervised, total = count_supervised(rows), torch.zeros((), device=self.hardware.device)
        for group in micro_batches(rows, self.micro_batch_tokens):
            with self._meter.watching(count_tokens(group)):
                share = loss_share(self.model, group, supervised)
                scale(share).backward()
            total += share.detach()
            self.fewest_kept_layers = min(self.fewest_kept_layers, self.model.mlkit_report.kept_layers)
        return float(total)

    def evaluate(self, rows: Sequence[Example], on_progress: Callable[[int, int], None] | None = None) -> float:
        self.model.eval()
        supervised, total = count_supervised(rows), 0.0
        groups = list(micro_batches(rows, self.micro_batch_tokens))
        for done, group in enumerate(groups, start=1):
            with torch.no_grad(), self._meter.watching(count_tokens(group)):
                total += float(loss_share(self.model, group, supervised))
            if on_progress:
                on_progress(done, len(groups))
        return total

    def peak_bytes(self, optimizer_tensors: Iterable[Tensor] = ()) -> int:
        return self._meter.peak_bytes([*self.model.parameters(), *self.model.buffers(), *optimizer_tensors])

    def execution(self) -> dict[str, Any]:
        """The fields of `results.Execution`, but for the peak."""
        report = {key: value for key, value in asdict(self.model.mlkit_report).items() if "layers" not in key}
        return {"device": str(self.hardware.device), "dtype": self.hardware.dtype_name, **report}
