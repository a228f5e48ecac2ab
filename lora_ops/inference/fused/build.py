"""Turns the engine's layers, once for each adapter, into one set of layers that generates for all the adapters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from lora_ops.architectures import spec as specs
from lora_ops.engine.blocks.composite import NormedBlock, ParallelBlock
from lora_ops.engine.blocks.interface import Block, Compute
from lora_ops.engine.blocks.moe import MoeBlock
from lora_ops.engine.blocks.projection import Lora, Projection, ProjectionGroup
from lora_ops.engine.build import Decoder
from lora_ops.engine.layer import Layer, Sublayer
from lora_ops.inference.fused.blocks import CachedAttention, MoeByAdapter
from lora_ops.inference.fused.projections import PackedGroup, PackedProjection, Projector
from lora_ops.inference.fused.recurrent import DeltaNet, ShortConv
from lora_ops.inference.runner import AdapterName
from lora_ops.inference.slots import TokenShape

T = TypeVar("T")
U = TypeVar("U")
ByAdapter = Mapping[AdapterName, T]
"""This holds the same part of the model once for each adapter. The parts differ only in their LoRA matrices."""


class LayerBuilder:
    """Builds the layers of generation, and notes what they need."""

    def __init__(self, decoders: ByAdapter[Decoder], compute: Compute) -> None:
        self.kv_shapes: list[tuple[TokenShape, TokenShape]] = []
        """There is an entry for each layer that stores keys and values."""
        self.adapter_bytes = 0
        """The layers' copies of the adapters take this much memory."""
        self._decoders = decoders
        self._compute = compute
        self._shared_cache_indices: dict[str, int] = {}

    def layers(self) -> list[Layer]:
        return [self._layer(layer) for layer in _any(self._decoders).layers]

    def _layer(self, layer: Layer) -> Layer:
        sublayers = []
        for place, sublayer in enumerate(layer.sublayers):
            blocks = {name: own.layers[layer.index].sublayers[place].block for name, own in self._decoders.items()}
            sublayers.append(Sublayer(sublayer.spec, self._normed_block(sublayer.spec, blocks, layer.index)))
        return replace(layer, sublayers=sublayers, adapters=())

    def _normed_block(self, spec: specs.SublayerSpec, blocks: ByAdapter[NormedBlock], index: int) -> NormedBlock:
        return replace(_any(blocks), block=self._block(spec.body, _each(blocks, lambda normed: normed.block), index))

    def _block(self, spec: specs.Body, blocks: ByAdapter[Any], index: int) -> Block:
        """Build one block of the layer `index`. The class of `blocks` is the one that the engine makes for `spec`."""
        if isinstance(spec, specs.RecurrentSpec):
            return self._recurrent_block(spec, blocks, index)
        if isinstance(spec, specs.ParallelSpec):
            branches = []
            for place, branch in enumerate(spec.branches):
                own_branches = {name: block.branches[place] for name, block in blocks.items()}
                branches.append(self._normed_block(branch, own_branches, index))
            return ParallelBlock(branches)
        if isinstance(spec, specs.MoeSpec):
            return self._moe(spec, blocks)

        input_specs = list(spec.inputs)
        if isinstance(spec, specs.MlpSpec) and spec.output_gate:
            input_specs.append(spec.output_gate)
        inputs = self._group(_each(blocks, lambda block: block.inputs), input_specs)
        output = self._projection(_each(blocks, lambda block: block.output), spec.output)
        block = replace(_any(blocks), inputs=inputs, output=output)
        if isinstance(spec, specs.AttentionSpec):
            return CachedAttention(block, self._cache_index(spec))
        mlp: Block = block
        return mlp

    def _recurrent_block(self, spec: specs.RecurrentSpec, blocks: ByAdapter[Any], index: int) -> Block:
        inputs = self._projector(_each(blocks, lambda block: block.inputs.members), spec.inputs)
        output = self._projector(_each(blocks, lambda block: [block.output]), [spec.output])
        recurrent_class = ShortConv if isinstance(spec, specs.ShortConvSpec) else DeltaNet
        return recurrent_class(block=_any(blocks), layer_index=index, inputs=inputs, output=output)

    def _cache_index(self, spec: specs.AttentionSpec) -> int:
        """Return an attention layer's place in the KV cache, which is a new one unless it reuses another's keys."""
        if spec.reuses_kv:
            return self._shared_cache_indices[spec.reuses_kv]
        index = len(self.kv_shapes)
        shape = (spec.kv_heads, spec.head_dim)
        self.kv_shapes.append((shape, shape))
        if spec.shares_kv:
            self._shared_cache_indices[spec.shares_kv] = index
        return index

    def _moe(self, spec: specs.MoeSpec, blocks: ByAdapter[MoeBlock]) -> MoeByAdapter:
        """Build a MoE whose experts run as they do in training. Their adapters are cast once, and kept."""
        router = self._projection(_each(blocks, lambda block: block.router), spec.router)
        projections = [projection for block in blocks.values() for projection in (block.gate_up, block.down)]
        adapters = [projection.lora for projection in projections if projection.lora]
        with torch.no_grad():
            Lora.begin_pass(adapters, self._compute, backward=False)
        for adapter in adapters:
            # A matrix that needed no cast is still the parameter itself, which a training step would change.
            adapter.matrices = [matrix.detach().clone() for matrix in adapter.matrices]
            self.adapter_bytes += sum(matrix.nbytes for matrix in adapter.matrices)
        return MoeByAdapter(_each(blocks, lambda block: replace(block, router=router)))

    def _group(self, groups: ByAdapter[ProjectionGroup], linears: Sequence[specs.LinearSpec]) -> PackedGroup:
        return PackedGroup(_any(groups).members, self._projector(_each(groups, lambda group: group.members), linears))

    def _projection(self, projections: ByAdapter[Projection], linear: specs.LinearSpec) -> PackedProjection:
        projector = self._projector(_each(projections, lambda projection: [projection]), [linear])
        return PackedProjection(_any(projections).frozen, lora=None, projector=projector)

    def _projector(self, members: ByAdapter[Sequence[Projection]], linears: Sequence[specs.LinearSpec]) -> Projector:
        projector = Projector(members, [linear.out_features for linear in linears], self._compute)
        self.adapter_bytes += projector.nbytes
        return projector


def _any(parts: ByAdapter[T]) -> T:
    """Return one of the parts, for what they all have in common."""
    return next(iter(parts.values()))


def _each(parts: ByAdapter[T], select: Callable[[T], U]) -> dict[AdapterName, U]:
    return {name: select(part) for name, part in parts.items()}
