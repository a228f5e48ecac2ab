"""Qwen2 and 2.5: biases on Q, K and V, and a sliding window in some layers."""

from dataclasses import replace

from lora_ops.architectures.parts import Config, attention, decoder, mlp, pre_norm_layer, window_of
from lora_ops.architectures.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    def layer(window: int | None) -> LayerSpec:
        mixer = attention(config, bias=True, window=window)
        return pre_norm_layer(config, replace(mixer, output=mixer.output._replace(bias=False)), mlp(config))

    return decoder(config, map(layer, windows(config)))


def windows(config: Config) -> list[int | None]:
    if not config.get("use_sliding_window"):
        return [None] * int(config["num_hidden_layers"])
    return [window_of(config, layer_type) for layer_type in config["layer_types"]]
