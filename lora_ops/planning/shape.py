"""The sizes of a model that decide its memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Shape":
        """Read a transformers config, filling in the usual proportions where it is silent."""

        def size(*names: str, default: int = 1) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int)), default)

        hidden = size("hidden_size", "n_embd", "d_model")
        heads = size("num_attention_heads", "n_head", "n_heads")
        return cls(
            layers=size("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
            hidden=hidden,
            intermediate=size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden),
            heads=heads,
            kv_heads=size("num_key_value_heads", default=heads),
            head_size=size("head_dim", default=hidden // heads),
            vocabulary=size("vocab_size"),
        )

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size
