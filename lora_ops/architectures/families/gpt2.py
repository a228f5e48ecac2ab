"""GPT-2 trains on the general path. It is described only so that its plan counts the right sizes."""

from dataclasses import replace

from lora_ops.architectures.families import unknown
from lora_ops.architectures.parts import Config, attention, pre_norm_layer
from lora_ops.architectures.spec import Activation, LinearSpec, MlpSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    hidden, width, layers = config["n_embd"], config.get("n_inner") or 4 * config["n_embd"], config["n_layer"]
    sizes = unknown.in_llamas_terms(config)
    mixer = attention(
        sizes,
        inputs=(LinearSpec("attn.c_attn", hidden, 3 * hidden, True),),
        output=LinearSpec("attn.c_proj", hidden, hidden, True),
    )
    feed_forward = MlpSpec(
        path="mlp",
        inputs=(LinearSpec("mlp.c_fc", hidden, width, True),),
        output=LinearSpec("mlp.c_proj", width, hidden, True),
        activation=Activation(),
    )
    norm_biases = (2 * layers + 1) * hidden
    return replace(
        unknown.describe(config),
        layers=(pre_norm_layer(sizes, mixer, feed_forward),) * layers,
        backbone="transformer",
        layer_list="h",
        other_parameters=config["n_positions"] * hidden + norm_biases,
        exact=True,
    )
