"""Runs the fused path: packed micro-batches go through layers whose backward passes are derived by hand.

The micro-batches of a wave all go through one layer before any goes through the next, so that a layer which must be
read or gathered is fetched once for all of them. Autograd runs nodes in the reverse of the order in which they were
made, so the backward pass goes a layer at a time too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from lora_ops.data.image_tokens import image_runs
from lora_ops.engine.blocks.interface import PER_LAYER_INPUT, Batch, Compute, Norm, chunks
from lora_ops.engine.build import Decoder
from lora_ops.engine.images import text_ids, with_image_embeddings
from lora_ops.engine.layer import Layer
from lora_ops.engine.modules import is_trainable, without_autocast
from lora_ops.engine.offload import OffloadBuffer, offload_buffer
from lora_ops.engine.packing import PackedBatch
from lora_ops.engine.rope import Positions, rope_tables
from lora_ops.kernels.dropout import draw_seed
from lora_ops.kernels.matmul import accumulation_dtype
from lora_ops.kernels.rows import upload
from lora_ops.memory.footprint import CheckpointPolicy

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def fused_hidden_states(
    decoder: Decoder, wave: Sequence[PackedBatch], compute: Compute, policy: CheckpointPolicy, stream_dtype: torch.dtype
) -> Tensor:
    """Return the final hidden states of the scored tokens of all the micro-batches, (scored, hidden).

    `stream_dtype` is the dtype of the residual stream.
    """
    device = wave[0].rows.device
    micro_batches = [_MicroBatch(decoder, packed, compute, stream_dtype) for packed in wave]
    offloads = policy.offload and torch.is_grad_enabled()
    offload = offload_buffer(device) if offloads else None
    # The last layers are the kept ones: their memory is free again by the time the others are recomputed.
    first_kept = len(decoder.layers) - policy.kept_layers
    for layer in decoder.layers:
        keep = layer.index >= first_kept
        for micro_batch in micro_batches:
            micro_batch.pass_through(layer, keep, offload)
    with without_autocast(device):  # Under autocast, cat refuses the other 16-bit dtype.
        x = torch.cat([micro_batch.take_scored_states() for micro_batch in micro_batches])
    hidden: Tensor = _NormNode.apply(x, decoder.final_norm, compute)  # type: ignore[no-untyped-call]
    return hidden


class _MicroBatch:
    """Holds one micro-batch's residual stream on its way through the layers."""

    def __init__(self, decoder: Decoder, packed: PackedBatch, compute: Compute, stream_dtype: torch.dtype) -> None:
        self._x, self._batch, self._per_layer_inputs = embed(decoder, packed, compute, stream_dtype)
        self._last_layer = len(decoder.layers) - 1
        # Sequences that share a prefix may score the same token, which the last layer computes only once.
        needed, order = packed.scored.unique(return_inverse=True)
        self._needed_tokens = upload(needed, self._x.device)
        self._scored_order = upload(order, self._x.device)

    def pass_through(self, layer: Layer, keep: bool, offload: OffloadBuffer | None) -> None:
        """Replace the residual stream by the layer's output for it."""
        if layer.index == self._last_layer and len(self._needed_tokens) < len(self._x):
            # In the last layer, the tokens that are not scored only serve as keys and values, and go no further.
            self._batch = replace(self._batch, output_tokens=self._needed_tokens)
        if self._per_layer_inputs:
            self._batch.shared[PER_LAYER_INPUT] = self._batch.select_outputs(self._per_layer_inputs[layer.index])
        self._x = layer(self._x, self._batch, keep, offload)

    def take_scored_states(self) -> Tensor:
        """Return the last layer's output for each scored token, and let go of the residual stream."""
        states = self._x[self._scored_order]
        del self._x
        return states


def embed(
    decoder: Decoder, packed: PackedBatch, compute: Compute, stream_dtype: torch.dtype
) -> tuple[Tensor, Batch, tuple[Tensor, ...]]:
    """Return the first layer's input, (tokens, hidden), the batch as the layers see it, and the per-layer inputs.

    Those are empty unless the model has an embedding for each layer. This draws the batch's dropout seeds from torch's
    generator.
    """
    spec = decoder.spec
    backbone = decoder.backbone
    device = packed.rows.device
    dropout_seeds: dict[object, int] = {owner: draw_seed() for owner in decoder.dropouts}
    token_ids = text_ids(packed.token_ids, backbone)
    if not decoder.weights.streamed_head:  # Streamed embeddings are looked up by the host.
        token_ids = upload(token_ids, device)
    if packed.embeds_padded and packed.origin:
        padded_ids, packed_indices = packed.origin
        padded_ids = text_ids(padded_ids, backbone).to(device)
        packed_indices = packed_indices.to(device)
        x: Tensor = backbone.embed_tokens(padded_ids).flatten(0, 1)[packed_indices]
    else:
        x = backbone.embed_tokens(token_ids[None])[0]
    if not is_trainable(backbone.embed_tokens):
        # Trainers make the embeddings require a gradient for their own checkpointing. The first layer can skip it.
        x = x.detach()
    x = with_image_embeddings(x.to(stream_dtype), packed.token_ids, packed.image_features)
    x, per_layer_inputs = first_layer_inputs(decoder, token_ids, x, compute)
    positions = Positions(packed.positions if packed.rope_axes is None else packed.rope_axes, packed.last_positions)
    rope = rope_tables(backbone, spec, positions, like=x.new_empty(0, dtype=accumulation_dtype(x.dtype)))
    images = list(image_runs(packed.token_ids.numpy())) if packed.image_features else []
    return x, Batch(compute, packed.rows, rope, dropout_seeds, images=images), per_layer_inputs


def first_layer_inputs(
    decoder: Decoder, token_ids: Tensor, embeddings: Tensor, compute: Compute
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Turn the embedding module's output, (tokens, hidden), into the first layer's input and the per-layer inputs."""
    spec = decoder.spec
    x = embeddings if spec.embedding_multiplier == 1 else embeddings * spec.embedding_multiplier
    if spec.per_layer_projection is None:
        return x, ()
    return x, _per_layer_inputs(decoder.backbone, token_ids, x, compute)


def _per_layer_inputs(
    backbone: "PreTrainedModel", token_ids: Tensor, x: Tensor, compute: Compute
) -> tuple[Tensor, ...]:
    """Return each layer's own embedding of the tokens, (tokens, per-layer width).

    The model's own code computes them. It is checkpointed in chunks, since its result is several times the hidden size.
    """

    def project(token_ids: Tensor, x: Tensor) -> Tensor:
        inputs: Tensor = backbone.project_per_layer_inputs(x, backbone.get_per_layer_inputs(token_ids, x))
        return inputs[0]

    parts = [
        checkpoint(project, token_ids[None, chunk], x[None, chunk], use_reentrant=False)
        for chunk in chunks(len(x), compute.tiling.mlp_tokens // 4)
    ]
    return torch.cat(parts).unbind(1)


class _NormNode(torch.autograd.Function):
    """Connects the final norm's two passes to autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, compute: Compute) -> Tensor:
        ctx.norm = norm
        ctx.compute = compute
        ctx.save_for_backward(x)
        with without_autocast(x.device):
            return norm.forward(x, compute)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        with without_autocast(dy.device):
            return ctx.norm.backward(dy, x, ctx.compute), None, None
