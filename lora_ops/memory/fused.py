"""Step memory on the fused path: the tensors that are alive at each moment that can be the peak.

The Triton kernels allocate only their results. The CPU's twins also hold temporaries, and widen 16-bit inputs.
"""

from lora_ops.memory.footprint import Footprint
from lora_ops.memory.setup import FLOAT32
from lora_ops.memory.tiling import chunk_size


class FusedFootprint(Footprint):
    def kept_layer_bytes(self, tokens: int) -> int:
        setup, shape = self.setup, self.setup.shape
        mlp = shape.hidden + 2 * shape.intermediate + sum(setup.ranks[name] for name in shape.mlp)
        return self._attention_saved(tokens) + tokens * mlp * setup.element_size

    def backward_bytes(self, tokens: int, kept: bool) -> int:
        setup, size = self.setup, self.setup.element_size
        held = 2 * tokens * setup.shape.hidden * size  # the gradients of the output and of the middle
        held += setup.layer_adapter_parameters * size * (size != FLOAT32)  # cast to the products' type
        held += 0 if kept else self._attention_saved(tokens)
        # An adapter's gradient sums are allocated when the pass reaches it.
        mlp, chunked = list(setup.shape.mlp), tokens > self.tiling.mlp_tokens
        return held + max(
            self._mlp(tokens, kept) + self._sums(mlp if chunked else ["down_proj"]),
            self._attention(tokens) + self._sums([*mlp, "o_proj"]),
            self._projections(tokens) + self._sums(list(setup.ranks)),
        )

    def _sums(self, names: list[str]) -> int:
        return FLOAT32 * sum(self.setup.ranks[name] * sum(self.setup.shape.projections[name]) for name in names)

    def _attention_saved(self, tokens: int) -> int:
        setup, shape = self.setup, self.setup.shape
        elements = 2 * shape.q_width + 2 * shape.kv_width + sum(setup.ranks[name] for name in shape.attention)
        return tokens * (elements * setup.element_size + shape.heads * FLOAT32)

    def _mlp(self, tokens: int, kept: bool) -> int:
        setup, shape, size = self.setup, self.setup.shape, self.setup.element_size
        rows = chunk_size(tokens, self.tiling.mlp_tokens)
        wide = rows * shape.intermediate * size
        # Beside the product and its gradient: the weight, a dropout mask, or the gradients of gate and up.
        extra = max(setup.dense_copy_bytes(shape.mlp["down_proj"]), self._mask(rows, "down_proj"), wide)
        return rows * shape.hidden * size + (2 if kept else 4) * wide + extra

    def _attention(self, tokens: int) -> int:
        setup, size = self.setup, self.setup.element_size
        q, kv = tokens * setup.shape.q_width, tokens * setup.shape.kv_width
        ours = (3 * q + 3 * kv) * size  # dout, q and k in position, and the three gradients
        if not setup.on_cpu:
            return ours + q * FLOAT32 + 2 * q * size  # FlashAttention's sums, with dk and dv for every head
        queries = 256 if tokens >= 768 else 64 if tokens >= 192 else 32  # PyTorch's tiles of scores
        scores = setup.threads * 2 * min(queries, tokens) * min(512, tokens)
        return ours + (scores + q + 2 * kv + (3 * q + 2 * kv) * (size < FLOAT32)) * FLOAT32

    def _projections(self, tokens: int) -> int:
        """From dq, dk and dv back to the layer's input."""
        setup, shape, size = self.setup, self.setup.shape, self.setup.element_size
        narrow = tokens * shape.hidden * size
        gradients = tokens * (shape.q_width + 2 * shape.kv_width) * size
        extra = max(
            setup.dense_copy_bytes(shape.attention["q_proj"]), self._mask(tokens, "q_proj"), narrow * setup.on_cpu
        )
        norm = tokens * shape.hidden * FLOAT32 * (2 + (size < FLOAT32)) * setup.on_cpu
        return narrow + max(gradients + narrow + extra, norm)

    def _mask(self, tokens: int, name: str) -> int:
        setup = self.setup
        masks = setup.on_cpu and setup.dropout and name in setup.adapted
        return masks * tokens * setup.shape.projections[name].inputs * (FLOAT32 + setup.element_size)
