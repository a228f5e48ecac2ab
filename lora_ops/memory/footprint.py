"""Step memory: the peak of a forward and backward pass, above the weights, the gradients and the optimizer.

It is what the layers save, summed, plus the largest workspace. Every term grows with the tokens, so it can be bisected.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from lora_ops.architectures.spec import AttentionSpec
from lora_ops.choices import PolicyName
from lora_ops.memory.setup import FLOAT32, AdaptedLayer, Setup
from lora_ops.memory.tiling import Tiling


class CheckpointPolicy(NamedTuple):
    """Gradient checkpointing: the last `kept_layers` save all that is costly, and the others only their input."""

    kept_layers: int
    offload: bool = False

    @classmethod
    def of(cls, name: str, layers: int) -> "CheckpointPolicy":
        return cls(layers if name == "keep" else 0, name == "offload")

    def name(self, layers: int) -> PolicyName:
        if self.offload:
            return "offload"
        return "keep" if self.kept_layers == layers else "mixed" if self.kept_layers else "recompute"


class LayerCost(NamedTuple):
    saved: int
    """What a kept layer saves beyond its input."""
    kept_workspace: int
    """An upper bound on what its passes hold beyond that."""
    recomputed_workspace: int
    """The same for a layer that saved only its input."""


@dataclass(frozen=True)
class Footprint(ABC):
    """An estimate for one way to run a step, on tokens that are all supervised."""

    setup: Setup
    tiling: Tiling

    @abstractmethod
    def layer_cost(self, layer: AdaptedLayer, tokens: int) -> LayerCost: ...

    def loss_bytes(self, tokens: int) -> int:
        """The head's workspace."""
        setup, hidden, size = self.setup, self.setup.spec.hidden_size, self.setup.element_size
        rows, columns = min(tokens, self.tiling.head_tokens), min(setup.spec.vocab_size, self.tiling.head_vocabulary)
        states = 3 * tokens * hidden * size  # before the norm, after it, and their gradient
        float32_tiles = (size < FLOAT32) + bool(setup.spec.logit_softcap) if setup.has_temporaries else 0
        tile = rows * columns * size + max(float32_tiles * rows * columns * FLOAT32, rows * hidden * size)
        weight_tiles = 2 * columns * hidden * size if setup.weight_size != size else 0
        return states + rows * hidden * FLOAT32 + tile + weight_tiles

    def offloaded_bytes(self, tokens: int) -> int:
        """What offloading puts on a CPU's disk, or in pinned host memory, which PyTorch rounds to a power of two."""
        each = self._input_bytes(tokens)
        return len(self.setup.layers) * (each if self.setup.on_cpu else 1 << (each - 1).bit_length())

    def step_bytes(self, tokens: int, policy: CheckpointPolicy) -> int:
        return self._peak(tokens, self._costs(tokens), policy)

    def fastest_policy(self, tokens: int, budget: int) -> CheckpointPolicy:
        """The fastest that fits the budget, or else the smallest."""
        costs = self._costs(tokens)
        policies = map(CheckpointPolicy, range(len(costs), -1, -1))
        fitting = (policy for policy in policies if self._peak(tokens, costs, policy) <= budget)
        return next(fitting, CheckpointPolicy(0, offload=True))

    def _costs(self, tokens: int) -> list[LayerCost]:
        by_kind = {layer: self.layer_cost(layer, tokens) for layer in set(self.setup.layers)}
        return [by_kind[layer] for layer in self.setup.layers]

    def _peak(self, tokens: int, costs: list[LayerCost], policy: CheckpointPolicy) -> int:
        setup, one_input, first_kept = self.setup, self._input_bytes(tokens), len(costs) - policy.kept_layers
        inputs = 0 if policy.offload else one_input
        saved = list(accumulate(inputs + (cost.saved if i >= first_kept else 0) for i, cost in enumerate(costs)))
        workspaces = [c.kept_workspace if i >= first_kept else c.recomputed_workspace for i, c in enumerate(costs)]
        # A GPU also prefetches the next layer's input.
        fetched = one_input * (1 if setup.on_cpu else 2) if policy.offload else 0
        gathered = round(max(map(setup.layer_bytes, setup.spec.layer_kinds))) if setup.shards > 1 else 0
        gathering = one_input + gathered * (3 if setup.on_cpu else 2)  # the all-gather has buffers of its own
        in_layers = fetched + max(
            below + max(gathered + own, gathering) for below, own in zip(saved, workspaces, strict=True)
        )
        return max(in_layers, saved[-1] + self.loss_bytes(tokens)) + tokens * self._bytes_beside_layers()

    def _bytes_beside_layers(self) -> int:
        """For each token: its indices, its RoPE angles, and what passes between layers beside the residual stream."""
        spec, size = self.setup.spec, self.setup.element_size
        attentions = [body for body in spec.bodies if isinstance(body, AttentionSpec)]
        angles = sum(rope.dim * (2 if rope.query_scaling else 1) for rope in {a.rope for a in attentions} if rope)
        # With their gradients, and a copy while those are added up or stacked.
        shared_kv = sum(5 * body.kv_width for body in attentions if body.shares_kv)
        per_layer = 3 * spec.per_layer_projection.out_features + spec.hidden_size if spec.per_layer_projection else 0
        return 40 + angles * FLOAT32 + (shared_kv + per_layer) * size

    def _input_bytes(self, tokens: int) -> int:
        return tokens * self.setup.spec.hidden_size * self.setup.element_size
