"""Step memory: the peak of a forward and backward pass, above weights, gradients and optimizer."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from lora_ops.choices import Policy
from lora_ops.memory.setup import FLOAT32, Setup
from lora_ops.memory.tiling import Tiling, chunk_size


class Saving(NamedTuple):
    """What a forward pass saves: all that is costly in the last `kept_layers`, and each other layer's input."""

    kept_layers: int
    offload: bool = False

    @classmethod
    def of(cls, policy: str, layers: int) -> "Saving":
        return cls(layers if policy == "keep" else 0, policy == "offload")

    def name(self, layers: int) -> Policy:
        if self.offload:
            return "offload"
        return "keep" if self.kept_layers == layers else "mixed" if self.kept_layers else "recompute"


@dataclass(frozen=True)
class Footprint(ABC):
    """An estimate for one way to run a step, on tokens that are all supervised and share nothing."""

    setup: Setup
    tiling: Tiling

    @abstractmethod
    def kept_layer_bytes(self, tokens: int) -> int:
        """What a kept layer saves beyond its input."""

    @abstractmethod
    def backward_bytes(self, tokens: int, kept: bool) -> int:
        """The peak of a layer's backward pass, above what was saved for it."""

    def loss_bytes(self, tokens: int) -> int:
        """The peak of the head's sweep."""
        setup, hidden, size = self.setup, self.setup.shape.hidden, self.setup.element_size
        rows = chunk_size(tokens, self.tiling.head_tokens)
        words = min(setup.shape.vocabulary, self.tiling.head_vocabulary)
        states = 3 * tokens * hidden * size  # before the norm, after it, and their gradient
        widened = rows * words * FLOAT32 * (setup.on_cpu and size < FLOAT32)
        tile = rows * words * size + max(widened, rows * hidden * size)
        return states + rows * hidden * FLOAT32 + tile + 2 * words * hidden * size * (setup.weight_size != size)

    def offloaded_bytes(self, tokens: int) -> int:
        """What offloading puts in the host's memory or on its disk."""
        return self.setup.shape.layers * self._input_bytes(tokens)

    def step_bytes(self, tokens: int, saving: Saving) -> int:
        setup, layers, kept = self.setup, self.setup.shape.layers, saving.kept_layers
        one_input = self._input_bytes(tokens)
        saved = (not saving.offload) * layers * one_input + kept * self.kept_layer_bytes(tokens)
        fetched = saving.offload * one_input * (1 if setup.on_cpu else 2)
        gathered = round(setup.layer_bytes) * (setup.shards > 1)
        peaks = [
            saved + self.loss_bytes(tokens),
            saved + fetched + gathered + self.backward_bytes(tokens, kept=kept > 0),
            saved + fetched + one_input + gathered * (3 if setup.on_cpu else 2),  # the gather has its own buffers
        ]
        if 0 < kept < layers:
            peaks.append((layers - kept) * one_input + gathered + self.backward_bytes(tokens, kept=False))
        return max(peaks) + tokens * setup.shape.head_size * FLOAT32

    def fastest_saving(self, tokens: int, budget: int) -> Saving:
        """The fastest that fits the budget, or else the smallest."""
        counts = range(self.setup.shape.layers + 1)
        fitting = bisect_right(counts, budget, key=lambda kept: self.step_bytes(tokens, Saving(kept)))
        return Saving(fitting - 1) if fitting else Saving(0, offload=True)

    def most_tokens(self, saving: Saving, budget: int, limit: int = 2**26) -> int:
        return bisect_right(range(1, limit + 1), budget, key=lambda tokens: self.step_bytes(tokens, saving))

    def _input_bytes(self, tokens: int) -> int:
        return tokens * self.setup.shape.hidden * self.setup.element_size
