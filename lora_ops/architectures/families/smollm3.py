"""SmolLM3: Llama without RoPE in some layers."""

from dataclasses import replace

from lora_ops.architectures.families.qwen2 import windows
from lora_ops.architectures.parts import Config, attention, decoder, mlp, pre_norm_layer
from lora_ops.architectures.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    def layer(window: int | None, has_rope: int) -> LayerSpec:
        mixer = attention(config, window=window)
        return pre_norm_layer(config, mixer if has_rope else replace(mixer, rope=None), mlp(config))

    # Despite its name, no_rope_layers holds 1 for a layer that has RoPE.
    return decoder(config, map(layer, windows(config), config["no_rope_layers"]))
