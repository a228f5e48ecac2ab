"""Describes all that decides a run's memory besides the batch, and adds up what stays taken from step to step."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from lora_ops.architectures.spec import LayerSpec, LinearSpec, ModelSpec, MoeSpec
from lora_ops.memory.tiling import tiling_for

FLOAT32 = 4
"""A float32 value takes this many bytes."""
TRAINING_COPIES = 3
"""A trainable parameter also has a gradient and AdamW's two moments."""
NF4_WEIGHT_BYTES = 0.5
NF4_SCALE_BYTES = 1 / 64 + FLOAT32 / (64 * 256)
"""NF4's scales add this much to each weight: one byte for every 64 weights, and a float32 for every 256 of those."""
STREAM_BUFFERS = 2
"""Streamed weights are read into one buffer while those in the other compute."""


def experts_per_token(layer: LayerSpec) -> int:
    """Return how many experts each token goes to in a layer, which is 1 if the layer has no MoE."""
    return max((body.top_k for body in layer.bodies if isinstance(body, MoeSpec)), default=1)


@dataclass(frozen=True, eq=False)
class AdaptedLayer:
    """Describes a decoder layer together with its adapters."""

    spec: LayerSpec
    ranks: Mapping[LinearSpec, int]
    """This has the adapter's rank for each of the layer's matrices, and zero where there is no adapter."""

    @property
    def adapter_parameters(self) -> int:
        return sum(linear.lora_parameters(rank) for linear, rank in self.ranks.items())


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Describes a run as far as its memory depends on it: the model, the adapter, the dtypes and the device."""

    spec: ModelSpec
    device: str
    """The device is cpu or cuda."""
    ranks: Mapping[str, int]
    """This has the rank of each adapted matrix, by the matrix's name in the model."""
    dropout: bool = False
    dora: bool = False
    element_size: int
    """A value in the compute dtype takes this many bytes."""
    weight_size: int
    """A frozen weight that is not quantized takes this many bytes."""
    quantized: bool = False
    shards: int = 1
    streamed_layers: int = 0
    """The matrices of this many layers are read again for every pass."""
    streams_vocabulary: bool = False
    """This is true if the embeddings and the head are streamed."""
    trains: bool = True
    """This is false if the adapter is only evaluated, and so has no gradients and no optimizer state."""
    threads: int = 1
    native: bool = False
    """This is true if the native CPU kernels run."""
    triton: bool = False
    """This is true if attention, the convolution and the delta rule are known to run in Triton on a GPU."""

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def computes_in_16_bits(self) -> bool:
        return self.element_size < FLOAT32

    @property
    def has_temporaries(self) -> bool:
        """Return whether the kernels hold float32 temporaries, as only the reference kernels on a CPU do."""
        return self.on_cpu and not self.native

    @cached_property
    def layers(self) -> list[AdaptedLayer]:
        """Return the layers in order. Those that are alike are one object, so that each kind is estimated once."""
        kinds: dict[tuple[LayerSpec, tuple[int, ...]], AdaptedLayer] = {}
        layers = []
        for index, layer in enumerate(self.spec.layers):
            layer_name = self.spec.layer_name(index)
            ranks = {linear: self.ranks.get(f"{layer_name}.{linear.path}", 0) for linear in layer.linears}
            kind = (layer, tuple(ranks.values()))
            layers.append(kinds.setdefault(kind, AdaptedLayer(layer, ranks)))
        return layers

    @cached_property
    def trainable_parameters(self) -> int:
        """Return the number of the adapter's parameters."""
        count = 0
        for name, linear in self.spec.named_linears(vocabulary=True):
            if name in self.ranks:
                count += linear.lora_parameters(self.ranks[name])
                if self.dora:  # DoRA also trains a magnitude for each output.
                    count += linear.out_features
        return count

    def stored_bytes(self, linear: LinearSpec) -> float:
        """Return the size of a matrix as it is held, without the scales of a quantized one."""
        bytes_per_weight = NF4_WEIGHT_BYTES if self._is_quantized(linear) else self.weight_size
        return linear.weights * bytes_per_weight

    def _is_quantized(self, linear: LinearSpec) -> bool:
        return self.quantized and linear.quantizable

    def layer_bytes(self, layer: LayerSpec) -> float:
        """Return the size of a layer's matrices, which are the part of it that can be sharded or streamed."""
        return sum(self.stored_bytes(linear) for linear in layer.linears)

    @cached_property
    def weight_bytes(self) -> int:
        """Return the size of the frozen weights on one device, with the buffers that stream the others.

        The layers' norms, biases and NF4 scales are never sharded or streamed.
        """
        linears = [linear for _, linear in self.spec.named_linears()]
        matrices = sum(self.stored_bytes(linear) for linear in linears)
        scales = sum(linear.weights * NF4_SCALE_BYTES for linear in linears if self._is_quantized(linear))
        other_parameters = self.spec.parameters - sum(linear.weights for linear in linears)
        whole_model = other_parameters * self.weight_size + scales + matrices

        on_other_ranks = sum(self.layer_bytes(layer) for layer in self.spec.layers) * (1 - 1 / self.shards)
        in_files = self.streamed_layer_bytes + self._streamed_vocabulary_bytes
        return round(whole_model - (on_other_ranks + in_files) + self._stream_buffer_bytes)

    @cached_property
    def streamed_indices(self) -> list[int]:
        """Return which layers are streamed. They are evenly spaced, so that the resident ones hide their reading."""
        return [number * len(self.spec.layers) // self.streamed_layers for number in range(self.streamed_layers)]

    @property
    def streamed_layer_bytes(self) -> int:
        """Return the size of the matrices of all the streamed layers together."""
        return round(sum(self.layer_bytes(self.spec.layers[index]) for index in self.streamed_indices))

    @property
    def streamed_head_bytes(self) -> int:
        """Return the size of the head's matrix if it is streamed, and otherwise zero."""
        return self.spec.vocab_size * self.spec.hidden_size * self.weight_size if self.streams_vocabulary else 0

    @property
    def _streamed_vocabulary_bytes(self) -> int:
        """Return the size of the head and of all the embeddings if they are streamed, and otherwise zero."""
        if not self.streams_vocabulary:
            return 0
        # A model with an embedding for each layer counts that table among its other parameters.
        per_layer_embeddings = self.spec.other_parameters if self.spec.per_layer_projection else 0
        tables = 1 if self.spec.tied_embeddings else 2
        return tables * self.streamed_head_bytes + per_layer_embeddings * self.weight_size

    @property
    def _stream_buffer_bytes(self) -> float:
        """Return the size of the buffers, each of which has room for any streamed layer and for a tile of the head."""
        full_tile = tiling_for(self.device).head_vocabulary * self.spec.hidden_size * self.weight_size
        head_tile = min(full_tile, self.streamed_head_bytes)
        layer_sizes = [self.layer_bytes(self.spec.layers[index]) for index in self.streamed_indices]
        return STREAM_BUFFERS * max([head_tile, *layer_sizes])

    @property
    def adapter_bytes(self) -> int:
        return self.trainable_parameters * FLOAT32

    @property
    def optimizer_bytes(self) -> int:
        """Return the size of the adapter's gradients and of AdamW's state."""
        return TRAINING_COPIES * self.adapter_bytes if self.trains else 0

    @property
    def resident_bytes(self) -> int:
        """Return the memory that stays taken from step to step."""
        return self.weight_bytes + self.adapter_bytes + self.optimizer_bytes

    def dense_copy_bytes(self, linear: LinearSpec) -> int:
        """Return the temporary memory that it takes to bring one matrix, or one expert's, into the compute dtype."""
        dequantized = self.weight_size if self._is_quantized(linear) else 0
        upcast = self.element_size if self.weight_size != self.element_size else 0
        return linear.in_features * linear.out_features * (dequantized + upcast)
