"""The fused path: a packed batch through hand-derived layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lora_ops.engine.blocks.interface import PER_LAYER_INPUT, Batch, Compute, Norm, chunks
from lora_ops.engine.modules import is_trainable, without_autocast
from lora_ops.engine.offload import offload_buffer
from lora_ops.engine.packing import PackedBatch
from lora_ops.engine.reading import Decoder
from lora_ops.engine.rope import rope_tables
from lora_ops.kernels.matmul import accumulation_dtype
from lora_ops.kernels.rows import upload
from lora_ops.memory.footprint import CheckpointPolicy


def fused_hidden_states(
    decoder: Decoder, packed: PackedBatch, compute: Compute, policy: CheckpointPolicy, stream_dtype: torch.dtype
) -> Tensor:
    """The final hidden states of the scored tokens, (scored, hidden)."""
    x, batch, per_layer_inputs = embed(decoder, packed, compute, stream_dtype)
    offload = offload_buffer(x.device) if policy.offload and torch.is_grad_enabled() else None
    needed, order = (upload(each, x.device) for each in packed.scored.unique(return_inverse=True))
    # The last layers are the kept ones: their memory is free again by the time the others are recomputed.
    first_kept, last = len(decoder.layers) - policy.kept_layers, len(decoder.layers) - 1
    for index, layer in enumerate(decoder.layers):
        if index == last and len(needed) < len(x):  # the other tokens serve attention, and go no further
            batch = replace(batch, output_tokens=needed)
        if per_layer_inputs:
            batch.shared[PER_LAYER_INPUT] = batch.outputs_of(per_layer_inputs[index])
        x = layer(x, batch, index >= first_kept, offload)
    x = x[order]
    hidden: Tensor = _NormNode.apply(x, decoder.final_norm, compute)  # type: ignore[no-untyped-call]
    return hidden


def embed(
    decoder: Decoder, packed: PackedBatch, compute: Compute, stream_dtype: torch.dtype
) -> tuple[Tensor, Batch, tuple[Tensor, ...]]:
    """The first layer's input, the batch as the layers see it, and each layer's own embeddings if it has any."""
    spec, backbone = decoder.spec, decoder.backbone
    token_ids = upload(packed.token_ids, packed.rows.device)
    if packed.embeds_padded and packed.origin:
        padded_ids, places = (each.to(packed.rows.device) for each in packed.origin)
        x: Tensor = backbone.embed_tokens(padded_ids).flatten(0, 1)[places]
    else:
        x = backbone.embed_tokens(token_ids[None])[0]
    # Trainers make the embeddings require a gradient for their checkpointing; the first layer can skip it.
    x = (x if is_trainable(backbone.embed_tokens) else x.detach()).to(stream_dtype)
    if spec.embedding_multiplier != 1:
        x = x * spec.embedding_multiplier
    rope = rope_tables(backbone, spec, packed, x.new_empty(0, dtype=accumulation_dtype(x.dtype)))
    per_layer_inputs = _per_layer_inputs(backbone, token_ids, x, compute) if spec.per_layer_projection else ()
    return x, Batch(compute, packed.rows, rope), per_layer_inputs


def _per_layer_inputs(backbone: Any, token_ids: Tensor, x: Tensor, compute: Compute) -> tuple[Tensor, ...]:
    """The model's own code, checkpointed in chunks, because its result is several times the hidden size."""

    def project(token_ids: Tensor, x: Tensor) -> Tensor:
        inputs: Tensor = backbone.project_per_layer_inputs(x, backbone.get_per_layer_inputs(token_ids, x))
        return inputs[0]

    parts = [
        checkpoint(project, token_ids[None, chunk], x[None, chunk], use_reentrant=False)
        for chunk in chunks(len(x), compute.tiling.mlp_tokens // 4)
    ]
    return torch.cat(parts).unbind(1)


class _NormNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, compute: Compute) -> Tensor:
        ctx.norm, ctx.compute = norm, compute
        ctx.save_for_backward(x)
        with without_autocast(x.device):
            return norm.forward(x, compute)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        with without_autocast(dy.device):
            return ctx.norm.backward(dy, *ctx.saved_tensors, ctx.compute), None, None
