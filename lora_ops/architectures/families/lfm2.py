"""LFM2 has a gated short convolution in place of attention in most layers, and its own names for the other parts."""

import math
from dataclasses import replace

from lora_ops.architectures.parts import Config, attention, decoder, mlp, norm
from lora_ops.architectures.spec import (
    AttentionSpec,
    ConvolutionSpec,
    LayerSpec,
    LinearSpec,
    ModelSpec,
    ShortConvSpec,
    SublayerSpec,
)


def describe(config: Config) -> ModelSpec:
    """Describe an LFM2 model."""
    config = {**config, "rms_norm_eps": config["norm_eps"], "hidden_act": "silu"}
    feed_forward = SublayerSpec(
        pre_norm=norm(config, "ffn_norm"),
        body=mlp(config, width=_mlp_width(config), path="feed_forward", names=("w1", "w3", "w2")),
    )
    layers = []
    for layer_type in config["layer_types"]:
        mixer = _convolution(config) if layer_type == "conv" else _attention(config)
        mixer_sublayer = SublayerSpec(pre_norm=norm(config, "operator_norm"), body=mixer)
        layers.append(LayerSpec((mixer_sublayer, feed_forward)))
    return decoder(config, layers, final_norm=norm(config, "embedding_norm"))


def _mlp_width(config: Config) -> int:
    """Return the MLP's intermediate size, which transformers may shrink, scale and round up from the config's."""
    width: int = config.get("block_ff_dim") or config["intermediate_size"]
    if not config["block_auto_adjust_ff_dim"]:
        return width
    width = 2 * width // 3
    multiplier = config["block_ffn_dim_multiplier"]
    multiple: int = config["block_multiple_of"]
    if multiplier is None:
        return width
    return math.ceil(int(multiplier * width) / multiple) * multiple


def _attention(config: Config) -> AttentionSpec:
    mixer = attention(config, bias=False)
    return replace(
        mixer,
        output=mixer.output._replace(path="self_attn.out_proj"),
        q_norm=norm(config, "self_attn.q_layernorm", mixer.head_dim),
        k_norm=norm(config, "self_attn.k_layernorm", mixer.head_dim),
    )


def _convolution(config: Config) -> ShortConvSpec:
    hidden = config["hidden_size"]
    bias = bool(config.get("conv_bias"))
    return ShortConvSpec(
        path="conv",
        inputs=(LinearSpec("conv.in_proj", hidden, 3 * hidden, bias),),
        convolution=ConvolutionSpec("conv.conv", hidden, config["conv_L_cache"], bias),
        output=LinearSpec("conv.out_proj", hidden, hidden, bias),
    )
