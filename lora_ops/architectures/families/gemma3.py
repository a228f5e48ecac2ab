"""Gemma 3 is Gemma 2 with norms on Q and K in place of the attention softcap, and a RoPE for each type of layer."""

from lora_ops.architectures.families.gemma2 import gemma_attention, gemma_decoder
from lora_ops.architectures.parts import Config, qk_norms
from lora_ops.architectures.spec import ModelSpec, RopeSpec


def describe(config: Config) -> ModelSpec:
    """Describe a Gemma 3 language model."""
    head_dim = config["head_dim"]
    norms = qk_norms(config, head_dim, offset=1.0)
    mixers = [
        gemma_attention(config, layer_type, rope=RopeSpec(head_dim, layer_type), sees_whole_images=True, **norms)
        for layer_type in config["layer_types"]
    ]
    return gemma_decoder(config, mixers)
