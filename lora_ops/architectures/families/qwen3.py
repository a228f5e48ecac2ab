"""Qwen3 and Qwen3-MoE: a norm on each head of Q and K."""

from lora_ops.architectures.families.qwen2 import windows
from lora_ops.architectures.parts import Config, attention, decoder, head_dim_of, mlp, moe, pre_norm_layer, qk_norms
from lora_ops.architectures.spec import Body, ModelSpec


def describe(config: Config) -> ModelSpec:
    head_dim = config["head_dim"]
    mixers = (attention(config, head_dim, window=window, **qk_norms(config, head_dim)) for window in windows(config))
    return decoder(config, (pre_norm_layer(config, mixer, mlp(config)) for mixer in mixers))


def describe_moe(config: Config) -> ModelSpec:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    mixer = attention(config, window=window, **qk_norms(config, head_dim_of(config)))

    def feed_forward(index: int) -> Body:
        if index in (config.get("mlp_only_layers") or ()) or (index + 1) % config.get("decoder_sparse_step", 1):
            return mlp(config)
        return moe(config, config["moe_intermediate_size"], normalizes_top_k=bool(config.get("norm_topk_prob")))

    layers = (pre_norm_layer(config, mixer, feed_forward(index)) for index in range(config["num_hidden_layers"]))
    return decoder(config, layers, adapts_experts_by_default=True)
