"""Granite: Llama with multipliers on the embeddings, the attention scores, the residuals and the logits."""

from dataclasses import replace

from lora_ops.architectures.families import unknown
from lora_ops.architectures.parts import Config, attention, mlp, pre_norm_layer, uniform_decoder
from lora_ops.architectures.spec import AttentionSpec, MlpSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    return _decoder(config, attention(config), mlp(config))


def describe_hybrid(config: Config) -> ModelSpec:
    """Granite 4, in its dense form."""
    if config["num_local_experts"] or not set(config["layer_types"]) <= {"attention", "full_attention"}:
        return unknown.describe(config, "Granite's Mamba layers and experts have no hand-derived backward pass")
    mixer = attention(config) if config.get("position_embedding_type") == "rope" else attention(config, rope=None)
    names = ("input_linear", "output_linear")
    return _decoder(config, mixer, mlp(config, config["shared_intermediate_size"], "shared_mlp", names))


def _decoder(config: Config, mixer: AttentionSpec, feed_forward: MlpSpec) -> ModelSpec:
    mixer = replace(mixer, scale=config.get("attention_multiplier", 1.0))
    return uniform_decoder(
        config,
        pre_norm_layer(config, mixer, feed_forward, scale=config.get("residual_multiplier", 1.0)),
        embedding_multiplier=config.get("embedding_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
    )
