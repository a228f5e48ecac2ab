"""Estimates of step memory: the peak of a forward and backward pass, above weights, gradients and optimizer."""

from dataclasses import dataclass

from lora_ops.planning.shape import Shape
from lora_ops.planning.tiling import Tiling

FLOAT32 = 4
TRAINING_COPIES = 3
"""A trainable parameter also has a gradient and AdamW's two moments."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Step memory on the fused path."""

    shape: Shape
    tiling: Tiling
    element_size: int
    rank_sum: int
    """The ranks of one layer's adapters, added up."""

    def step_bytes(self, tokens: int, kept_layers: int) -> int:
        inputs = self.shape.layers * self.shape.hidden * self.element_size * tokens
        return inputs + kept_layers * self.kept_layer_bytes(tokens) + self.workspace_bytes(tokens)

    def layers_to_keep(self, tokens: int, budget: int) -> int:
        spare = budget - self.step_bytes(tokens, kept_layers=0)
        return max(0, min(self.shape.layers, spare // self.kept_layer_bytes(tokens)))

    def kept_layer_bytes(self, tokens: int) -> int:
        """What a kept layer saves beyond its input."""
        s = self.shape
        elements = 2 * s.q_width + 2 * s.kv_width + s.hidden + 2 * s.intermediate + self.rank_sum
        return tokens * (elements * self.element_size + s.heads * FLOAT32)

    def workspace_bytes(self, tokens: int) -> int:
        s, tiling = self.shape, self.tiling
        attention = tokens * (6 * s.q_width + 8 * s.kv_width + 4 * s.hidden) * self.element_size
        mlp = min(tokens, tiling.mlp_tokens) * 6 * s.intermediate * self.element_size
        logits = min(tokens, tiling.head_tokens) * min(s.vocabulary, tiling.head_vocabulary) * 2 * FLOAT32
        return attention + max(mlp, logits)


class GeneralFootprint(Footprint):
    """Step memory on the general path, where autograd decides what is saved. Generous: the model is unknown."""

    def kept_layer_bytes(self, tokens: int) -> int:
        s = self.shape
        activations = tokens * (12 * s.hidden + 6 * s.q_width + 6 * s.intermediate) * FLOAT32
        scores = 3 * s.heads * tokens**2 * FLOAT32  # eager attention stores them
        return activations + scores

    def workspace_bytes(self, tokens: int) -> int:
        return 2 * self.kept_layer_bytes(tokens) + super().workspace_bytes(tokens)
