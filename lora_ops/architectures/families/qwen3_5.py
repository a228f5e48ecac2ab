"""Qwen3.5 has Gated DeltaNet in most layers, gated attention in the rest, and norms that scale by 1 + weight."""

from dataclasses import replace

from lora_ops.architectures.parts import (
    Config,
    activation,
    attention,
    decoder,
    mlp,
    moe,
    norm,
    pre_norm_layer,
    qk_norms,
    rotary_dim,
)
from lora_ops.architectures.spec import (
    AttentionSpec,
    Body,
    ConvolutionSpec,
    DeltaNetSpec,
    LinearSpec,
    ModelSpec,
    ParallelSpec,
    RopeSpec,
    SublayerSpec,
)


def describe(config: Config) -> ModelSpec:
    """Describe a dense Qwen3.5 language model."""
    return _decoder(config, mlp(config))


def describe_moe(config: Config) -> ModelSpec:
    """Describe a Qwen3.5-MoE language model, which adds one gated expert for all tokens to the routed ones."""
    shared_gate = LinearSpec("mlp.shared_expert_gate", config["hidden_size"], 1)
    shared_expert = mlp(config, width=config["shared_expert_intermediate_size"], path="mlp.shared_expert")
    branches = (
        SublayerSpec(pre_norm=None, body=moe(config, config["moe_intermediate_size"])),
        SublayerSpec(pre_norm=None, body=replace(shared_expert, output_gate=shared_gate)),
    )
    return _decoder(config, ParallelSpec(branches))


def _decoder(config: Config, feed_forward: Body) -> ModelSpec:
    mixers: dict[str, Body] = {"full_attention": _gated_attention(config), "linear_attention": _delta_net(config)}
    layers = [
        pre_norm_layer(config, mixers[layer_type], feed_forward, offset=1.0) for layer_type in config["layer_types"]
    ]
    spec = decoder(config, layers, final_norm=norm(config, "norm", offset=1.0))
    if activation(config).name != "silu":
        return replace(spec, not_fused_because=f"the linear attention's activation is {activation(config).name}")
    return spec


def _gated_attention(config: Config) -> AttentionSpec:
    """Describe attention whose Q projection is twice as wide, because it also gives each head's output gate."""
    head_dim = config["head_dim"]
    rope = RopeSpec(rotary_dim(config, head_dim), multimodal=True)
    mixer = attention(config, head_dim=head_dim, rope=rope, **qk_norms(config, head_dim, offset=1.0))
    q_proj, k_proj, v_proj = mixer.inputs
    q_and_gate_proj = q_proj._replace(out_features=2 * q_proj.out_features)
    return replace(mixer, inputs=(q_and_gate_proj, k_proj, v_proj), has_output_gate=True)


def _delta_net(config: Config) -> DeltaNetSpec:
    """Describe the linear attention block."""
    hidden = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    key_heads = config["linear_num_key_heads"]
    key_dim = config["linear_key_head_dim"]
    value_dim = config["linear_value_head_dim"]
    value_width = heads * value_dim
    qkv_width = 2 * key_heads * key_dim + value_width
    return DeltaNetSpec(
        path="linear_attn",
        inputs=(
            LinearSpec("linear_attn.in_proj_qkv", hidden, qkv_width),
            LinearSpec("linear_attn.in_proj_z", hidden, value_width),
            LinearSpec("linear_attn.in_proj_b", hidden, heads),
            LinearSpec("linear_attn.in_proj_a", hidden, heads),
        ),
        convolution=ConvolutionSpec("linear_attn.conv1d", qkv_width, config["linear_conv_kernel_dim"]),
        key_heads=key_heads,
        heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        norm=norm(config, "linear_attn.norm", value_dim),
        output=LinearSpec("linear_attn.out_proj", value_width, hidden),
    )
