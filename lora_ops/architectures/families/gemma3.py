"""Gemma 3: Gemma 2 with QK-norm in place of the attention softcap, and a RoPE for each type of layer."""

from lora_ops.architectures.families.gemma2 import gemma, gemma_attention
from lora_ops.architectures.parts import Config, qk_norms
from lora_ops.architectures.spec import ModelSpec, RopeSpec


def describe(config: Config) -> ModelSpec:
    head_dim = config["head_dim"]
    norms = qk_norms(config, head_dim, offset=1.0)
    return gemma(config, lambda kind: gemma_attention(config, kind, rope=RopeSpec(head_dim, kind), **norms))
