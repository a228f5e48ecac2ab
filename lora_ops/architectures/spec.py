"""Describes a decoder as plain data. The engine, the memory estimates and the adapter's targets all follow from it.

A `ModelSpec` has layers, a layer has sublayers, and a sublayer has a body (such as attention, an MLP or a MoE)
with optional norms around it. A `path` is a module's or parameter's dotted name within its decoder layer, such as
`self_attn.q_proj`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from lora_ops.architectures.storage import UNQUANTIZED, Storage


class LinearSpec(NamedTuple):
    """Describes one weight matrix, or the stacked matrices of a MoE's experts."""

    path: str
    in_features: int
    out_features: int
    bias: bool = False
    kind: Literal["module", "router", "experts", "vocabulary"] = "module"
    """A "module" is an `nn.Linear`, and "vocabulary" stands for the embeddings or the head."""
    experts: int = 1

    @property
    def is_parameter(self) -> bool:
        """Return whether this is a bare parameter and not a module. PEFT adapts those by `target_parameters`."""
        return self.kind in ("router", "experts")

    @property
    def weights(self) -> int:
        """Return the number of weights, over all experts and without the bias."""
        return self.experts * self.in_features * self.out_features

    @property
    def quantizable(self) -> bool:
        """Return whether NF4 applies to this matrix."""
        return self.kind in ("module", "experts")

    def lora_parameters(self, rank: int) -> int:
        """Return the number of parameters in an adapter of this rank on the matrix."""
        return self.experts * rank * (self.in_features + self.out_features)


class NormSpec(NamedTuple):
    """Describes an RMSNorm over `width` adjacent features, whose output is scaled by `offset` + its weight."""

    path: str
    width: int
    eps: float
    offset: float = 0.0
    has_weight: bool = True


class Activation(NamedTuple):
    """Describes the gated activation act(min(gate, limit)) · (clamp(up, ±limit) + up_offset)."""

    name: str = "silu"
    """This is transformers' name for `act`. The kernels know `silu` and `gelu_pytorch_tanh`."""
    alpha: float = 1.0
    """SiLU is computed as x·sigmoid(alpha·x)."""
    limit: float | None = None
    up_offset: float = 0.0

    @property
    def polynomial(self) -> tuple[float, float]:
        """Return `linear` and `cubic` in x·sigmoid(linear·x + cubic·x³), a form that both SiLU and tanh-GELU have."""
        if self.name == "silu":
            return float(self.alpha), 0.0
        linear = 2 * math.sqrt(2 / math.pi)
        return linear, 0.044715 * linear


class RopeSpec(NamedTuple):
    """Describes the rotary position embedding of one attention layer."""

    dim: int
    """This many leading features of each head are rotated."""
    layer_type: str | None = None
    """The model's rotary module is called with this, if it has a table for each type of layer."""
    query_scaling: tuple[float, int] | None = None
    """Given (β, n), the queries are multiplied by 1 + β·log(1 + ⌊position / n⌋)."""
    multimodal: bool = False
    """This is true for M-RoPE, which takes a position on each of three axes. For text they are equal."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Describes a block of causal self-attention with its projections."""

    path: str
    heads: int
    kv_heads: int
    head_dim: int
    inputs: tuple[LinearSpec, ...]
    """These project to Q, K and V, separately or as one fused matrix.

    A layer with only Q and K uses K as V too. A layer that has `reuses_kv` has only Q.
    """
    output: LinearSpec
    scale: float
    rope: RopeSpec | None
    window: int | None = None
    softcap: float | None = None
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    v_norm: NormSpec | None = None
    has_sinks: bool = False
    sees_whole_images: bool = False
    """If this is true, the tokens of one image attend to each other in both directions."""
    has_output_gate: bool = False
    """If this is true, each head of Q is followed by a gate whose sigmoid multiplies its output."""
    shares_kv: str | None = None
    """Later layers find this layer's K and V under this name."""
    reuses_kv: str | None = None
    """This layer takes its K and V from the earlier layer that shares them under this name."""

    @property
    def q_width(self) -> int:
        """Return the number of features in all the query heads together."""
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """Return the number of features in all the heads of K together, which V has too."""
        return self.kv_heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """Describes a gated MLP, down(act(gate(x)) · up(x))."""

    path: str
    inputs: tuple[LinearSpec, ...]
    """These are the gate and up projections, separately or as one fused matrix."""
    output: LinearSpec
    activation: Activation
    gates_per_layer_input: bool = False
    """If this is true, the layer's own embedding of the token replaces the up projection."""
    output_gate: LinearSpec | None = None
    """The sigmoid of this projection of the input multiplies the output."""


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """Describes a mixture of experts: a router that sends each token to `top_k` gated MLPs."""

    path: str
    router: LinearSpec
    gate_up: LinearSpec
    down: LinearSpec
    top_k: int
    activation: Activation
    normalizes_top_k: bool = True
    """If this is true, the routing weights of a token's chosen experts are scaled to sum to 1."""
    transposed: bool = False
    """If this is true, the experts are stored as (experts, in, out), with gate and up interleaved."""
    router_norm: NormSpec | None = None
    """This norm precedes the router. Its weight is the parameter at its path, divided by √width."""
    expert_norm: NormSpec | None = None
    expert_scales: str | None = None
    """This is the path of a parameter that holds a factor for each expert."""


class ConvolutionSpec(NamedTuple):
    """Describes a causal convolution over tokens, in which each channel has a filter of its own."""

    path: str
    channels: int
    taps: int
    bias: bool = False

    @property
    def parameters(self) -> int:
        return self.channels * (self.taps + self.bias)

    @property
    def state_values(self) -> int:
        """Return the number of earlier inputs that the next token needs."""
        return self.channels * (self.taps - 1)


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    """Describes LFM2's gated convolution, out(c · conv(b · v))."""

    path: str
    inputs: tuple[LinearSpec, ...]
    """This has one projection, which gives b, c and v."""
    convolution: ConvolutionSpec
    output: LinearSpec

    @property
    def state_values(self) -> int:
        """Return the number of values that a sequence carries from one token to the next."""
        return self.convolution.state_values


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Describes Gated DeltaNet, a linear attention in which each head keeps a matrix of (key_dim, value_dim)."""

    path: str
    inputs: tuple[LinearSpec, ...]
    """These project to Q, K and V together, to the output's gate, to the writes' strength, and to the decay."""
    convolution: ConvolutionSpec
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    norm: NormSpec
    output: LinearSpec

    @property
    def key_width(self) -> int:
        """Return the number of features in all the heads of K together, which Q has too."""
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def matrix_values(self) -> int:
        """Return the number of values in the matrices of all the heads."""
        return self.heads * self.key_dim * self.value_dim

    @property
    def state_values(self) -> int:
        """Return the number of values that a sequence carries from one token to the next."""
        return self.convolution.state_values + self.matrix_values


@dataclass(frozen=True)
class ParallelSpec:
    """Describes several branches that take the same input, and whose outputs are summed."""

    branches: tuple["SublayerSpec", ...]


RecurrentSpec = ShortConvSpec | DeltaNetSpec
Body = AttentionSpec | RecurrentSpec | MlpSpec | MoeSpec | ParallelSpec


class SublayerSpec(NamedTuple):
    """Describes one residual step, x + residual_scale · post_norm(body(pre_norm(x)))."""

    pre_norm: NormSpec | None
    body: Body
    post_norm: NormSpec | None = None
    residual_scale: float = 1.0

    def walk(self) -> Iterator["SublayerSpec"]:
        """Yield this sublayer, and then every parallel branch within it."""
        yield self
        if isinstance(self.body, ParallelSpec):
            for branch in self.body.branches:
                yield from branch.walk()

    @property
    def mixes_tokens(self) -> bool:
        """Return whether a token's output depends on other tokens."""
        return isinstance(self.body, (AttentionSpec, ShortConvSpec, DeltaNetSpec))

    @property
    def linears(self) -> list[LinearSpec]:
        """Return every matrix in the sublayer, those of its branches included."""
        return [linear for part in self.walk() for linear in _own_linears(part.body)]


@dataclass(frozen=True)
class LayerSpec:
    """Describes one decoder layer."""

    sublayers: tuple[SublayerSpec, ...]
    """These run in order. Only the first may mix tokens."""
    output_scale: str | None = None
    """This is the path of a factor on the layer's output."""

    @cached_property
    def linears(self) -> list[LinearSpec]:
        """Return every matrix in the layer."""
        return [linear for sublayer in self.sublayers for linear in sublayer.linears]

    @cached_property
    def bodies(self) -> list[Body]:
        """Return the body of every sublayer and of every parallel branch."""
        return [part.body for sublayer in self.sublayers for part in sublayer.walk()]

    @cached_property
    def parameters(self) -> int:
        """Return the number of parameters in the layer."""
        weights = sum(linear.weights for linear in self.linears)
        biases = sum(linear.experts * linear.out_features for linear in self.linears if linear.bias)
        others = sum(_parameters_outside_linears(part) for sublayer in self.sublayers for part in sublayer.walk())
        return weights + biases + others


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Describes a whole causal language model."""

    family: str
    """This is the language model's `model_type`, for use in messages."""
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    hidden_size: int
    vocab_size: int
    max_positions: int | None
    """A sequence may have at most this many tokens. It is None if the model has no limit."""
    tied_embeddings: bool
    backbone: str = "model"
    """This is the name of the module that holds the embeddings and the layers."""
    layer_list: str = "layers"
    """The backbone holds the decoder layers in the attribute of this name."""
    multimodal: bool = False
    """This is true if the language model is part of a larger model, whose other parts are not described. Only such
    a model takes images."""
    embedding_multiplier: float = 1.0
    scaled_embedding_module: bool = False
    """This is true if the embedding module scales its output, and so rounds it to the weights' dtype."""
    per_layer_projection: LinearSpec | None = None
    """This is set if each layer also gets an embedding of its own. Its path starts at the backbone."""
    other_parameters: int = 0
    """This counts the parameters that no other field describes, such as position embeddings."""
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    long_rope_from: int | None = None
    """Under LongRoPE or dynamic RoPE, a sequence of more tokens than this takes other frequencies."""
    dynamic_rope: bool = False
    """This is true if each length past `long_rope_from` has its own frequencies, unlike in LongRoPE."""
    adapts_experts_by_default: bool = False
    """This is true if PEFT's `all-linear` includes the experts and their router."""
    overflows_in_float16: bool = False
    """This is true if the family's published models have activations too large for float16."""
    stored_dtype: str | None = None
    """This is the dtype that the checkpoint's config names."""
    storage: Storage = UNQUANTIZED
    not_fused_because: str | None = None
    """If the model cannot take the fused path, this says why."""
    own_loss_because: str | None = None
    """If only the model's own forward pass gives the right loss, this says why."""
    exact: bool = True
    """This is false if the sizes are a guess, made by assuming that the model is built like Llama."""

    @property
    def has_rope_axes(self) -> bool:
        """Return whether an image's tokens have positions on three axes, which is M-RoPE."""
        return any(isinstance(body, AttentionSpec) and body.rope and body.rope.multimodal for body in self.bodies)

    @property
    def sees_whole_images(self) -> bool:
        """Return whether in any layer the tokens of one image attend to each other in both directions."""
        return any(isinstance(body, AttentionSpec) and body.sees_whole_images for body in self.bodies)

    @property
    def stored_in_4_bits(self) -> bool:
        """Return whether the checkpoint is already quantized to bitsandbytes' 4 bits."""
        return self.storage.reading == "4_bits"

    @property
    def parameters(self) -> int:
        """Return the number of parameters in the language model. Tied embeddings count once."""
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        projection = self.per_layer_projection.weights if self.per_layer_projection else 0
        layers = sum(layer.parameters for layer in self.layers)
        return embeddings + projection + layers + self.final_norm.width + self.other_parameters

    @cached_property
    def layer_kinds(self) -> list[LayerSpec]:
        """Return the distinct layers, in the order in which each first occurs."""
        return list(dict.fromkeys(self.layers))

    @cached_property
    def bodies(self) -> list[Body]:
        """Return the bodies of the distinct layers."""
        return [body for layer in self.layer_kinds for body in layer.bodies]

    @property
    def needs_eager_attention(self) -> bool:
        """Return whether attention has a softcap or sinks, which in transformers only `eager` always applies."""
        return any(isinstance(body, AttentionSpec) and (body.softcap or body.has_sinks) for body in self.bodies)

    def layer_name(self, index: int) -> str:
        """Return a decoder layer's name in the whole model, such as `model.layers.0`."""
        return f"{self.backbone}.{self.layer_list}.{index}"

    def named_linears(self, vocabulary: bool = False) -> Iterator[tuple[str, LinearSpec]]:
        """Yield every matrix with its name in the whole model. `vocabulary` adds the embeddings and the head."""
        for index, layer in enumerate(self.layers):
            for linear in layer.linears:
                yield f"{self.layer_name(index)}.{linear.path}", linear
        if self.per_layer_projection:
            yield f"{self.backbone}.{self.per_layer_projection.path}", self.per_layer_projection
        if vocabulary:
            for name in (f"{self.backbone}.embed_tokens", "lm_head"):
                yield name, LinearSpec(name, self.hidden_size, self.vocab_size, kind="vocabulary")


def _own_linears(body: Body) -> tuple[LinearSpec, ...]:
    """Return a body's matrices. A parallel body has none of its own, since its branches hold them."""
    match body:
        case AttentionSpec() | ShortConvSpec() | DeltaNetSpec():
            return (*body.inputs, body.output)
        case MlpSpec() if body.output_gate:
            return (*body.inputs, body.output, body.output_gate)
        case MlpSpec():
            return (*body.inputs, body.output)
        case MoeSpec():
            return body.router, body.gate_up, body.down
    return ()


def _parameters_outside_linears(sublayer: SublayerSpec) -> int:
    """Count a sublayer's norm weights, attention sinks, expert scales and the like."""
    body = sublayer.body
    norms = [sublayer.pre_norm, sublayer.post_norm]
    others = 0
    match body:
        case AttentionSpec():
            norms += [body.q_norm, body.k_norm, body.v_norm]
            others = body.heads if body.has_sinks else 0
        case MoeSpec():
            norms += [body.router_norm, body.expert_norm]
            others = body.down.experts if body.expert_scales else 0
        case ShortConvSpec():
            others = body.convolution.parameters
        case DeltaNetSpec():
            norms.append(body.norm)
            others = body.convolution.parameters + 2 * body.heads  # Each head has an A_log and a dt_bias.
    return others + sum(norm.width for norm in norms if norm and norm.has_weight)
