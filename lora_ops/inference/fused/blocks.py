"""Wraps the engine's attention and MoE blocks for generation. The other blocks run as they do in training."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lora_ops.data.image_tokens import image_runs
from lora_ops.engine.blocks.attention import AttentionBlock, gate_and_merge_heads
from lora_ops.engine.blocks.interface import Batch, LazyInput, Saved
from lora_ops.engine.blocks.moe import MoeBlock
from lora_ops.inference.fused.step import AdapterSpan, Step, as_step
from lora_ops.inference.runner import AdapterName
from lora_ops.kernels.cache import LayerCache
from lora_ops.kernels.reference.decoding import prefill_attention


class ForwardOnly:
    """Completes the engine's `Block` for a block that only generates."""

    def backward(self, dy: Tensor, x: LazyInput, saved: Saved | None, batch: Batch, needs_dx: bool) -> Tensor | None:
        raise TypeError("A block for generation has no backward pass.")


@dataclass(frozen=True)
class CachedAttention(ForwardOnly):
    """Stores the step's keys and values in the KV cache, and attends to the cache."""

    block: AttentionBlock
    cache_index: int
    """This is the layer's place in the cache. A layer that reuses keys has that of the layer which made them."""

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, None]:
        step = as_step(batch)
        block = self.block
        compute = step.compute
        cache = step.cache.layers[self.cache_index]
        projected, _ = block.inputs.forward(x(), step)
        heads, gate = block.split_heads(projected)
        heads = [norm.forward(each, compute) if norm else each for each, norm in zip(heads, block.norms, strict=False)]

        q_angles, k_angles = step.rope[block.spec.rope] if block.spec.rope else (None, None)
        if block.spec.reuses_kv:
            q = compute.kernels.rope(heads[0], *q_angles, False) if q_angles else heads[0]
        else:
            q, k, v = heads
            q = compute.kernels.rope_and_store(q, k, v, q_angles, k_angles, cache, step.inputs.new_slots)
        y, _ = block.output.forward(gate_and_merge_heads(self._attend(q, cache, step), gate, step), step)
        return y, None

    def _attend(self, q: Tensor, cache: LayerCache, step: Step) -> Tensor:
        """Return the attention of the queries, (tokens, heads, head_dim), in the same shape."""
        options = self.block.options
        kernels = step.compute.kernels
        if not step.prompt_slots:
            return kernels.decode_attention(q, cache, step.inputs.decoding, options)
        parts = []
        if decoding_count := len(step.layout.decoding):
            parts.append(kernels.decode_attention(q[:decoding_count], cache, step.inputs.decoding, options))
        max_scores = step.compute.tiling.prefill_scores
        for (chunk, tokens), slots in zip(step.layout.prompts, step.prompt_slots, strict=True):
            images = list(image_runs(chunk.token_ids)) if self.block.spec.sees_whole_images else []
            parts.append(prefill_attention(q[tokens], cache, slots, options, max_scores, images))
        return torch.cat(parts)


@dataclass(frozen=True)
class MoeByAdapter(ForwardOnly):
    """Gives a MoE the tokens of one adapter at a time, since it reorders its tokens by expert."""

    blocks: Mapping[AdapterName, MoeBlock]

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, None]:
        step = as_step(batch)
        hidden = x()
        parts = [self._forward_span(hidden[span.tokens], span, step) for span in step.adapters]
        return parts[0] if len(parts) == 1 else torch.cat(parts), None

    def _forward_span(self, x: Tensor, span: AdapterSpan, step: Step) -> Tensor:
        own_step = replace(step, adapters=[AdapterSpan(span.adapter, slice(None))])
        y, _ = self.blocks[span.adapter].forward(lambda: x, own_step)
        return y
