"""Runs a step of generation on the engine's own blocks, so that the model that answers is the model that trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lora_ops.architectures.spec import MoeSpec, RecurrentSpec
from lora_ops.engine.blocks.interface import PER_LAYER_INPUT, Compute, Norm
from lora_ops.engine.build import Decoder, read_decoder
from lora_ops.engine.engine import Engine
from lora_ops.engine.frozen import quant_states
from lora_ops.engine.fused import first_layer_inputs
from lora_ops.engine.head import Head
from lora_ops.engine.images import text_ids, with_image_embeddings
from lora_ops.engine.modules import Unsupported, is_plain_linear
from lora_ops.engine.rope import rope_tables
from lora_ops.inference.fused.build import LayerBuilder
from lora_ops.inference.fused.replay import Replayer
from lora_ops.inference.fused.step import Layout, Step, StepInputs
from lora_ops.inference.prefix_cache import PADDING_SLOT
from lora_ops.inference.runner import AdapterName, Chunk
from lora_ops.inference.slots import SlotTensors
from lora_ops.kernels.cpu import projection as native
from lora_ops.kernels.matmul import accumulation_dtype, linear
from lora_ops.kernels.rows import Rows, upload
from lora_ops.memory.generation import GenerationFootprint
from lora_ops.memory.tiling import round_up

MIN_TABLE_WIDTH = 1024
"""A replayed step's table of slots is padded to this or a higher power of two, so that it seldom changes shape."""


class FusedRunner:
    """Implements `Runner` for engines on the fused path. Raises `Unsupported` if it cannot run them together."""

    takes_one_sequence = False

    def __init__(self, engines: Mapping[AdapterName, Engine], warn: Callable[[str], None]) -> None:
        engine = next(iter(engines.values()))
        self._compute = engine.compute()
        self._device = engine.model.device
        self._weights = engine.weights
        self._image_features = engine.image_features
        self._heads = {name: each.head for name, each in engines.items()}
        self._decoders = {name: read_decoder(each.model, each.spec, each.weights) for name, each in engines.items()}
        self._decoder = next(iter(self._decoders.values()))
        _require_same_frozen_layers(list(self._decoders.values()))

        builder = LayerBuilder(self._decoders, self._compute)
        self._layers = builder.layers()
        self._adapter_bytes = builder.adapter_bytes
        self._slots = SlotTensors(builder.kv_shapes, self._compute.dtype, self._device)
        self._slot_count = 0
        self.slot_bytes = self._slots.slot_bytes
        footprint = GenerationFootprint.of(engine.footprint(None).setup)
        self.state_bytes = footprint.state_bytes
        self._max_recorded_rows = footprint.max_recorded_rows
        self._replayer = Replayer(self._device, warn) if _has_static_steps(engine) else None

    def held_bytes(self) -> int:
        recordings = self._replayer.nbytes if self._replayer else 0
        return self._slots.nbytes + recordings + self._adapter_bytes

    def resize(self, slot_count: int, capacity: int) -> None:
        if slot_count > self._slot_count:
            if self._replayer:
                self._replayer.forget()
            self._slots.resize(slot_count)
            self._slot_count = slot_count

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        replayer = self._replayer_for(chunks)
        longest = max((len(chunk.slots) for chunk in chunks if len(chunk.token_ids) == 1), default=0)
        with self._weights.wave():
            if replayer:
                layout = Layout([*chunks, *self._padding(chunks)])
                table_width = max(MIN_TABLE_WIDTH, _next_power_of_two(longest))
                shape = (tuple(chunk.adapter for chunk in layout.chunks), table_width)
                hidden = replayer.run(shape, partial(self._run_layers, layout), self._inputs(layout, table_width))
            else:
                layout = Layout(chunks)
                hidden = self._run_layers(layout, self._inputs(layout, longest))
            if layout.logit_tokens != list(range(len(hidden))):
                hidden = hidden[upload(np.array(layout.logit_tokens, np.int64), self._device)]
            return self._logits(hidden, [chunk.adapter for chunk in chunks for _ in range(chunk.logit_count)])

    def _replayer_for(self, chunks: Sequence[Chunk]) -> Replayer | None:
        """Return the replayer if this step only decodes, and has few enough rows to gain by it."""
        replayer = self._replayer
        is_too_large = self._device.type == "cpu" and len(chunks) > self._max_recorded_rows
        if replayer is None or not replayer.is_enabled or is_too_large:
            return None
        return replayer if all(len(chunk.token_ids) == 1 for chunk in chunks) else None

    def _padding(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Return rows that fill a GPU's batch up to one of a few sizes. They cost it next to nothing, unlike a CPU."""
        if self._device.type == "cpu":
            return []
        padded_count = min(_next_power_of_two(len(chunks)), round_up(len(chunks), 32))
        row = replace(chunks[0], slots=np.array([PADDING_SLOT], np.int32), logit_count=0)
        return [row] * (padded_count - len(chunks))

    def _inputs(self, layout: Layout, table_width: int) -> StepInputs:
        """Embed the tokens, and put on the device all else that the layers read."""
        decoder = self._decoder
        dtype = self._compute.dtype
        with_images = layout.token_ids()
        token_ids = text_ids(with_images, decoder.backbone)
        if not self._weights.streamed_head:  # Streamed embeddings are looked up by the host.
            token_ids = upload(token_ids, self._device)
        parts = []
        for name, tokens in layout.adapter_spans():  # An adapter may have trained the embeddings too.
            own = self._decoders[name]
            embeddings = own.backbone.embed_tokens(token_ids[None, tokens])[0].to(dtype)
            embeddings = with_image_embeddings(embeddings, with_images[tokens], self._image_features)
            parts.append(first_layer_inputs(own, token_ids[tokens], embeddings, self._compute))
        x = _joined([x for x, _ in parts])
        per_layer_inputs = tuple(_joined(layer) for layer in zip(*(inputs for _, inputs in parts), strict=True))
        like = x.new_empty(0, dtype=accumulation_dtype(dtype))
        return StepInputs(
            x=x,
            per_layer_inputs=per_layer_inputs,
            rope=rope_tables(decoder.backbone, decoder.spec, layout.positions(), like),
            new_slots=layout.new_slots(self._device),
            decoding=layout.cached_sequences(table_width, self._device),
        )

    def _run_layers(self, layout: Layout, inputs: StepInputs) -> Tensor:
        """Return the final hidden states of all the step's tokens, (tokens, hidden)."""
        step = Step(
            compute=self._compute,
            rows=Rows(tuple(len(chunk.token_ids) for chunk in layout.chunks), self._device),
            rope=inputs.rope,
            layout=layout,
            inputs=inputs,
            adapters=layout.adapter_spans(),
            prompt_slots=[upload(chunk.slots, self._device) for chunk, _ in layout.prompts],
            cache=self._slots,
        )
        stream = _ResidualStream(inputs.x, self._compute)
        for layer in self._layers:
            if inputs.per_layer_inputs:
                step.shared[PER_LAYER_INPUT] = inputs.per_layer_inputs[layer.index]
            with self._weights.layer(layer.index, prefetch=layer.index + 1):
                for sublayer in layer.sublayers:
                    normed = sublayer.block
                    update, _ = normed.block.forward(partial(stream.read, normed.pre_norm), step)
                    if normed.post_norm:
                        update = normed.post_norm.forward(update, self._compute)
                    stream.add(update, sublayer.spec.residual_scale)
                if layer.output_scale is not None:
                    stream.read(norm=None).mul_(layer.output_scale)
        return stream.read(self._decoder.final_norm)

    def _logits(self, hidden: Tensor, adapters: list[AdapterName]) -> Tensor:
        """Return the logits for final hidden states, (rows, hidden), each by the head of its row's adapter."""
        if not adapters:
            return hidden.new_empty(0, self._decoder.spec.vocab_size)
        rows_by_head: dict[AdapterName, list[int]] = {}
        for row, name in enumerate(adapters):
            # The adapters that leave the head alone share one pass over its matrix.
            sharing = [other for other in rows_by_head if _have_same_matrix(self._heads[name], self._heads[other])]
            rows_by_head.setdefault(sharing[0] if sharing else name, []).append(row)
        if len(rows_by_head) == 1:
            return _head_logits(self._heads[adapters[0]], hidden, self._compute)
        logits_by_row: dict[int, Tensor] = {}
        for name, rows in rows_by_head.items():
            logits = _head_logits(self._heads[name], hidden[upload(np.array(rows), self._device)], self._compute)
            logits_by_row.update(zip(rows, logits, strict=True))
        return torch.stack([logits_by_row[row] for row in range(len(adapters))])


class _ResidualStream:
    """Holds the hidden states. An update waits for the next norm, so that one kernel does both."""

    def __init__(self, x: Tensor, compute: Compute) -> None:
        self._x = x
        self._compute = compute
        self._update: Tensor | None = None
        self._scale = 1.0

    def add(self, update: Tensor, scale: float) -> None:
        """Add scale·update. The stream must be read before the next call."""
        self._update = update
        self._scale = scale

    def read(self, norm: Norm | None) -> Tensor:
        """Return the hidden states, (tokens, hidden), after `norm` if there is one."""
        update = self._update
        self._update = None
        if update is None:
            return norm.forward(self._x, self._compute) if norm else self._x
        if norm is None:
            return self._x.add_(update, alpha=self._scale)
        return self._compute.kernels.add_rms_norm(self._x, update, self._scale, norm.weight, norm.offset, norm.eps)


def _head_logits(head: Head, hidden: Tensor, compute: Compute) -> Tensor:
    """Return a head's logits, (rows, vocabulary), without ever converting its whole matrix to the compute dtype."""
    if not is_plain_linear(head.module):
        return head.logits(hidden)
    is_native = compute.kernels.name == "native"
    is_read_in_place = is_native or head.as_linear.weight.dtype == hidden.dtype
    tile_rows = head.as_linear.out_features if is_read_in_place else compute.tiling.head_vocabulary
    parts = []
    for tile in head.weight(tile_rows).tiles():
        if is_native:
            parts.append(native.project(hidden, [native.readable(tile)]))
        else:
            parts.append(linear(hidden, tile.to(hidden.dtype)))
    logits = _joined(parts, dim=1)
    if head.as_linear.bias is not None:
        logits += head.as_linear.bias
    return head.scale_and_cap(logits)


def _have_same_matrix(head: Head, other: Head) -> bool:
    if not (is_plain_linear(head.module) and is_plain_linear(other.module)):
        return False
    return head.as_linear.weight.data_ptr() == other.as_linear.weight.data_ptr()


def _has_static_steps(engine: Engine) -> bool:
    """Return whether all decoding steps of one shape run the same kernels on the same addresses.

    Recurrent states belong to their requests, streamed weights move, and only Triton's grouped kernels are the same
    for any routing. On a CPU a recording would also keep every dequantized or widened weight, which is a second copy of
    the model.
    """
    bodies = engine.spec.bodies
    kernels = engine.compute().kernels
    if engine.weights.streamed_layers or any(isinstance(body, RecurrentSpec) for body in bodies):
        return False
    if any(isinstance(body, MoeSpec) for body in bodies) and kernels.is_reference("experts"):
        return False
    backend = kernels.name
    if engine.model.device.type != "cpu":
        return backend == "triton"
    if any(quant_states(module) for module in engine.model.modules()):
        return False
    matrices = [parameter for parameter in engine.model.parameters() if parameter.ndim == 2]
    return backend == "native" and all(map(native.can_read, matrices))


def _require_same_frozen_layers(decoders: Sequence[Decoder]) -> None:
    """Raise `Unsupported` unless the decoders' layers and final norms hold the very same frozen weights."""

    def addresses(decoder: Decoder) -> set[int]:
        layers = getattr(decoder.backbone, decoder.spec.layer_list)
        frozen = [weight for name, weight in layers.named_parameters() if "lora_" not in name]
        return {weight.data_ptr() for weight in (*frozen, decoder.final_norm.weight)}

    if any(addresses(decoder) != addresses(decoders[0]) for decoder in decoders[1:]):
        raise Unsupported("an adapter has changed the base model's weights")


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
