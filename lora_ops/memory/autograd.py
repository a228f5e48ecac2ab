"""Step memory where autograd decides what is saved: in PEFT, and on mlkit's general path."""

from dataclasses import dataclass
from typing import ClassVar

from lora_ops.memory.footprint import Footprint
from lora_ops.memory.setup import FLOAT32


@dataclass(frozen=True)
class GeneralFootprint(Footprint):
    """transformers' layers with PEFT's float32 adapters, under mlkit's head."""

    row_length: int | None = None
    """By default the tokens are one row."""
    autocasts: ClassVar[bool] = False

    def kept_layer_bytes(self, tokens: int) -> int:
        setup, shape, size = self.setup, self.setup.shape, self.setup.element_size
        norms = shape.norms_per_layer * shape.hidden + (shape.q_width + shape.kv_width) * (
            shape.architecture == "qwen3"
        )
        attention = 4 * shape.q_width if shape.eager_attention else 2 * shape.q_width + 2 * shape.kv_width
        mlp = (4 if shape.architecture == "gpt2" else 3) * shape.intermediate
        # A norm saves its input in float32, and that takes the place of the layer's input.
        per_token = (
            (norms + shape.heads) * FLOAT32 + (attention + mlp - shape.hidden) * size + self._adapters_per_token()
        )
        casts = setup.layer_adapter_parameters * size * (self.autocasts and size < FLOAT32)
        return tokens * per_token + casts + self._scores(tokens) * (FLOAT32 + size * (1 + (size < FLOAT32)))

    def backward_bytes(self, tokens: int, kept: bool) -> int:
        setup, shape, size = self.setup, self.setup.shape, self.setup.element_size
        gradients = tokens * (2 * shape.hidden + 2 * shape.intermediate) * size
        gradients += (
            tokens * shape.intermediate * (FLOAT32 * (size < FLOAT32) if list(shape.mlp)[-1] in setup.adapted else size)
        )
        weight = max(map(setup.dense_copy_bytes, shape.projections.values()))
        recomputed = 0 if kept else self.kept_layer_bytes(tokens) + self._input_bytes(tokens) * (size < FLOAT32)
        return recomputed + max(gradients + weight, 2 * self._scores(tokens) * FLOAT32)

    def _adapters_per_token(self) -> int:
        setup, shape = self.setup, self.setup.shape
        size = setup.element_size if self.autocasts else FLOAT32
        inputs = sum(sides.inputs for sides in setup.adapted.values())
        if setup.dropout:
            saved = inputs * (size + (FLOAT32 if setup.on_cpu else 1))
        elif setup.element_size < FLOAT32:
            saved = inputs * size  # each adapter casts its input for itself
        else:
            (*into_attention, _), (*into_mlp, down) = shape.attention, shape.mlp
            groups = ((into_attention, shape.hidden), (into_mlp, shape.hidden), ([down], shape.intermediate))
            saved = sum(width for names, width in groups if setup.adapted.keys() & names) * size
        return saved + sum(setup.ranks.values()) * size

    def _scores(self, tokens: int) -> int:
        shape = self.setup.shape
        return shape.eager_attention * shape.heads * tokens * min(tokens, self.row_length or tokens)


class PeftFootprint(GeneralFootprint):
    """The same layers under transformers' own loss, and in 16 bits under autocast, as its Trainer runs them."""

    autocasts = True

    def loss_bytes(self, tokens: int) -> int:
        """The log-probabilities, their gradient and the logits' gradient, all in float32."""
        shape, size = self.setup.shape, self.setup.element_size
        return tokens * (shape.vocabulary * (3 * FLOAT32 + size * shape.eager_attention) + shape.hidden * FLOAT32)
