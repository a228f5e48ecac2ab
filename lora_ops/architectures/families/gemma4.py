"""Gemma 4 has wider heads in its full-attention layers.

Depending on its size, it may also reuse K and V in its last layers, give each layer its own embedding of the token, and
have a MoE beside each MLP.
"""

from dataclasses import replace

from lora_ops.architectures.parts import (
    Config,
    activation,
    attention,
    decoder,
    mlp,
    moe,
    norm,
    qk_norms,
    sandwich_layer,
    window_of,
)
from lora_ops.architectures.spec import (
    AttentionSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelSpec,
    ParallelSpec,
    RopeSpec,
    SublayerSpec,
)


def describe(config: Config) -> ModelSpec:
    """Describe a Gemma 4 language model."""
    layers = [_layer(config, index) for index in range(config["num_hidden_layers"])]
    spec = decoder(config, layers, scaled_embedding_module=True, logit_softcap=config.get("final_logit_softcapping"))
    per_layer_width = config["hidden_size_per_layer_input"]
    if not per_layer_width:
        return spec
    total_width = len(layers) * per_layer_width
    embedding_parameters = config["vocab_size_per_layer_input"] * total_width
    norm_parameters = per_layer_width
    return replace(
        spec,
        per_layer_projection=LinearSpec("per_layer_model_projection", spec.hidden_size, total_width),
        other_parameters=embedding_parameters + norm_parameters,
    )


def _layer(config: Config, index: int) -> LayerSpec:
    mixer = _attention(config, index)
    mlp_width = config["intermediate_size"]
    if mixer.reuses_kv and config.get("use_double_wide_mlp"):
        mlp_width *= 2
    mixer_sublayer, feed_forward = sandwich_layer(config, mixer, mlp(config, mlp_width)).sublayers

    if config.get("enable_moe_block"):
        # The MLP and the experts each get a norm after them, and the usual norm then applies to their sum.
        dense_branch = feed_forward._replace(post_norm=norm(config, "post_feedforward_layernorm_1"))
        both_branches = ParallelSpec((dense_branch, _experts_branch(config)))
        feed_forward = SublayerSpec(pre_norm=None, body=both_branches, post_norm=feed_forward.post_norm)

    sublayers = [mixer_sublayer, feed_forward]
    if config["hidden_size_per_layer_input"]:
        sublayers.append(_per_layer_input(config))
    return LayerSpec(tuple(sublayers), output_scale="layer_scalar")


def _attention(config: Config, index: int) -> AttentionSpec:
    layer_types = config["layer_types"]
    layer_type = layer_types[index]
    sizes_by_layer = {int(key): sizes for key, sizes in config["per_layer_config"].items()}
    own_sizes = sizes_by_layer.get(index, {})
    head_dim = own_sizes.get("head_dim") or config["head_dim"]
    mixer = attention(
        config,
        head_dim=head_dim,
        kv_heads=own_sizes.get("num_key_value_heads"),
        scale=1.0,
        window=window_of(config, layer_type),
        rope=RopeSpec(head_dim, layer_type),
        sees_whole_images=config.get("use_bidirectional_attention") == "vision" and layer_type == "sliding_attention",
        v_norm=norm(config, "self_attn.v_norm", head_dim)._replace(has_weight=False),
        **qk_norms(config, head_dim),
    )
    q_proj, k_proj, v_proj = mixer.inputs

    # Each of the last layers reuses the K and V of the last layer of its own type that computes them.
    first_reusing_layer = len(layer_types) - config.get("num_kv_shared_layers", 0)
    if index >= first_reusing_layer:
        return replace(mixer, inputs=(q_proj,), k_norm=None, v_norm=None, reuses_kv=layer_type)
    is_last_of_its_type = layer_type not in layer_types[index + 1 : first_reusing_layer]
    is_reused = is_last_of_its_type and layer_type in layer_types[first_reusing_layer:]

    uses_k_as_v = config.get("attention_k_eq_v") and layer_type == "full_attention"
    inputs = (q_proj, k_proj) if uses_k_as_v else (q_proj, k_proj, v_proj)
    return replace(mixer, inputs=inputs, shares_kv=layer_type if is_reused else None)


def _experts_branch(config: Config) -> SublayerSpec:
    body = moe(
        config,
        width=config["moe_intermediate_size"],
        experts_path="experts",
        path="router",
        top_k=config["top_k_experts"],
        router=LinearSpec("router.proj", config["hidden_size"], config["num_experts"]),
        router_norm=norm(config, "router.scale"),
        expert_norm=norm(config, "pre_feedforward_layernorm_2"),
        expert_scales="router.per_expert_scale",
    )
    return SublayerSpec(pre_norm=None, body=body, post_norm=norm(config, "post_feedforward_layernorm_2"))


def _per_layer_input(config: Config) -> SublayerSpec:
    """Describe the small gated MLP that mixes in the layer's own embedding of the token."""
    hidden = config["hidden_size"]
    width = config["hidden_size_per_layer_input"]
    body = MlpSpec(
        path="act_fn",
        inputs=(LinearSpec("per_layer_input_gate", hidden, width),),
        output=LinearSpec("per_layer_projection", width, hidden),
        activation=activation(config),
        gates_per_layer_input=True,
    )
    return SublayerSpec(pre_norm=None, body=body, post_norm=norm(config, "post_per_layer_input_norm"))
