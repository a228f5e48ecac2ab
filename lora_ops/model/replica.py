"""Runs waves of micro-batches on one process's copy of the model, and measures their memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.data.examples import sequences_of
from lora_ops.engine.frozen import resident_bytes
from lora_ops.engine.log_probs import token_log_probs
from lora_ops.engine.meter import PeakMeter
from lora_ops.inference.generator import Generator
from lora_ops.loading.assembly import LoadedModel
from lora_ops.model.batching import Batcher, BatchLimits, Wave
from lora_ops.objectives.interface import Metrics, Objective, Totals


class Replica:
    """One process's copy of the model, with its engine. It knows nothing of other ranks, and never retries."""

    def __init__(self, loaded: LoadedModel, limits: BatchLimits) -> None:
        self.module = loaded.module
        self.engine = loaded.engine
        self.hardware = loaded.hardware
        self.has_dropout = any(isinstance(each, nn.Dropout) and each.p > 0 for each in self.module.modules())
        # With dropout, two sequences get different masks on the same prefix.
        self.batcher = Batcher(limits, packs=self.engine.report.path == "fused", shares_prefixes=not self.has_dropout)
        self._generation_bytes = limits.generation_bytes
        self._meter = PeakMeter(self.hardware.device)
        self._resident_bytes = resident_bytes(self.module) + self.engine.weights.buffer_bytes
        self._is_training: bool | None = None
        self._generators_warnings: set[str] = set()

    def log_probs(
        self, waves: Sequence[Wave], on_progress: Callable[[int, int], None] | None = None, temperature: float = 1.0
    ) -> list[Tensor]:
        """Return a tensor of shape (supervised tokens,) on the host for each sequence of the waves."""
        self._set_training(False)
        log_probs = []
        for done, wave in enumerate(waves, start=1):
            with torch.no_grad(), self._meter.watching(self.batcher.tokens_in(wave)), self.engine.weights.wave():
                on_device = self._forward(wave, temperature)
                on_host = torch.cat(on_device).cpu()
            log_probs += on_host.split([len(each) for each in on_device])
            if on_progress:
                on_progress(done, len(waves))
        return log_probs

    def accumulate_gradients(
        self, waves: Sequence[Wave], objective: Objective, totals: Totals, loss_scale: float, seed: int
    ) -> Metrics:
        """Add the gradient of the waves' loss to `.grad`, and return what the waves add to the step's metrics."""
        self._set_training(True)
        torch.manual_seed(seed)  # This decides the dropout masks.
        parts = []
        for wave in waves:
            with self._meter.watching(self.batcher.tokens_in(wave)), self.engine.weights.wave():
                parts.append(self._forward_backward(wave, objective, totals, loss_scale))
            self.engine.policy.note_completed([self.engine.policy.latest])
        # The values are read only now, so that the host does not wait for a GPU between waves.
        return sum_metrics(parts)

    def generator(self, warn: Callable[[str], None]) -> Generator:
        """Return a generator for the adapter as it is now. It must not be used after the next training step."""

        def warn_once(warning: str) -> None:
            if warning not in self._generators_warnings:
                self._generators_warnings.add(warning)
                warn(warning)

        self._set_training(False)
        loaded = LoadedModel(self.module, self.engine, self.hardware)
        return Generator({None: loaded}, warn_once, memory_bytes=self._generation_bytes, meter=self._meter)

    def count_memory_of(self, other: "Replica") -> None:
        """Make this replica's peak include another model on the same device, such as its teacher."""
        self._resident_bytes += other._resident_bytes
        other._meter = self._meter

    def peak_bytes(self, optimizer_bytes: int = 0) -> int:
        return self._meter.peak_bytes(self._resident_bytes + optimizer_bytes)

    def execution(self) -> dict[str, Any]:
        """Return what the model runs on, as the fields of a result."""
        report = self.engine.report
        return self.hardware.described() | {
            "path": report.path,
            "path_reason": report.path_reason,
            "backend": report.backend,
            "backend_reason": report.backend_reason,
            "streamed_layers": self.engine.weights.streamed_layers,
        }

    def _forward(self, wave: Wave, temperature: float) -> list[Tensor]:
        sequences = [sequences_of(micro_batch) for micro_batch in wave]
        return token_log_probs(self.module, self.engine, sequences, temperature)

    def _forward_backward(
        self, wave: Wave, objective: Objective, totals: Totals, loss_scale: float
    ) -> dict[str, Tensor]:
        """Run one wave. Its autograd graph, and what that has offloaded, are freed on return."""
        examples = [example for micro_batch in wave for example in micro_batch]
        loss = objective.loss(examples, self._forward(wave, objective.temperature), totals)
        (loss.value * loss_scale).backward()
        return loss.detached()

    def _set_training(self, is_training: bool) -> None:
        # Setting the mode walks the whole model, so it is done only when the mode changes.
        if is_training != self._is_training:
            self.module.train(is_training)
            self._is_training = is_training


def sum_metrics(parts: Iterable[Mapping[str, Tensor | float]]) -> Metrics:
    """Add up the metrics of a step's waves or ranks."""
    sums: Metrics = {}
    for part in parts:
        for name, value in part.items():
            sums[name] = sums.get(name, 0.0) + float(value)
    return sums
