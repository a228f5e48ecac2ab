"""Llama 2 and 3, and the many models of their shape, such as SmolLM2."""

from lora_ops.architectures.parts import Config, attention, mlp, pre_norm_layer, uniform_decoder
from lora_ops.architectures.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    return uniform_decoder(config, pre_norm_layer(config, attention(config), mlp(config)))
