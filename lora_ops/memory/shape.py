"""The sizes of a model that decide its memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lora_ops.choices import FUSED_ARCHITECTURES

KNOWN_ARCHITECTURES = FUSED_ARCHITECTURES | {"gemma2", "gpt2", "phi3"}
"""The `model_type`s whose parameters are counted exactly. Any other is taken to be built like Llama."""


class Sides(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True, kw_only=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    positions: int | None
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    experts: int
    eager_attention: bool
    """Whether the attention scores are stored, as a cap on them requires."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Shape":
        """Read a transformers config, filling in the usual proportions where it is silent."""

        def size(*names: str, default: int = 1) -> int:
            return next((config[n] for n in names if isinstance(config.get(n), int) and config[n] > 0), default)

        architecture = str(config.get("model_type"))
        hidden = size("hidden_size", "n_embd", "d_model")
        heads = size("num_attention_heads", "n_head", "n_heads")
        wide = ("n_inner",) if architecture == "gpt2" else ("moe_intermediate_size", "intermediate_size", "ffn_dim")
        return cls(
            architecture=architecture,
            layers=size("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
            hidden=hidden,
            intermediate=size(*wide, default=4 * hidden),
            heads=heads,
            kv_heads=size("num_key_value_heads", default=heads),
            head_size=size("head_dim", default=max(1, hidden // heads)),
            vocabulary=size("vocab_size"),
            positions=size("max_position_embeddings", "n_positions", default=0) or None,
            tied=bool(config.get("tie_word_embeddings", architecture not in FUSED_ARCHITECTURES)),
            attention_bias=bool(config.get("attention_bias")) or architecture == "gpt2",
            mlp_bias=bool(config.get("mlp_bias")) or architecture == "gpt2",
            experts=size("num_local_experts", "num_experts", "n_routed_experts"),
            eager_attention=bool(config.get("attn_logit_softcapping")),
        )

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def norms_per_layer(self) -> int:
        return 4 if self.architecture == "gemma2" else 2

    @cached_property
    def attention(self) -> dict[str, Sides]:
        """A layer's attention matrices, by the names that --targets takes. The last is the output's."""
        h, q, kv = self.hidden, self.q_width, self.kv_width
        match self.architecture:
            case "gpt2":
                return {"attn.c_attn": Sides(h, 3 * h), "attn.c_proj": Sides(h, h)}
            case "phi3":
                return {"qkv_proj": Sides(h, q + 2 * kv), "o_proj": Sides(q, h)}
        return {"q_proj": Sides(h, q), "k_proj": Sides(h, kv), "v_proj": Sides(h, kv), "o_proj": Sides(q, h)}

    @cached_property
    def mlp(self) -> dict[str, Sides]:
        h, wide = self.hidden, self.intermediate
        match self.architecture:
            case "gpt2":
                return {"mlp.c_fc": Sides(h, wide), "mlp.c_proj": Sides(wide, h)}
            case "phi3":
                return {"gate_up_proj": Sides(h, 2 * wide), "down_proj": Sides(wide, h)}
        return {"gate_proj": Sides(h, wide), "up_proj": Sides(h, wide), "down_proj": Sides(wide, h)}

    @property
    def projections(self) -> dict[str, Sides]:
        return self.attention | self.mlp

    @property
    def layer_matrix_parameters(self) -> int:
        attention, mlp = (sum(i * o for i, o in part.values()) for part in (self.attention, self.mlp))
        return attention + self.experts * mlp

    @property
    def parameters(self) -> int:
        norm = self.hidden * (2 if self.architecture == "gpt2" else 1)
        vectors = self.norms_per_layer * norm + 2 * self.head_size * (self.architecture == "qwen3")
        vectors += self.attention_bias * sum(sides.outputs for sides in self.attention.values())
        vectors += self.mlp_bias * sum(sides.outputs for sides in self.mlp.values())
        vectors += (self.q_width + 2 * self.kv_width) * (self.architecture == "qwen2")
        tables = self.vocabulary * (1 if self.tied else 2) + (self.positions or 0) * (self.architecture == "gpt2")
        return self.layers * (self.layer_matrix_parameters + vectors) + tables * self.hidden + norm
