"""Turns a model's config into its `ModelSpec`, by handing it to the file of the model's family."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from lora_ops.architectures.families import (
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
    unknown,
)
from lora_ops.architectures.parts import Config
from lora_ops.architectures.spec import MlpSpec, ModelSpec, MoeSpec
from lora_ops.architectures.storage import Storage, storage_of

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "gemma2": gemma2.describe,
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoehybrid": granite.describe_hybrid,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "ministral3": mistral.describe_ministral3,
    "mistral": mistral.describe,
    "olmo3": olmo3.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3.describe_moe,
    "smollm3": smollm3.describe,
}
"""This maps the `model_type` of each known language model to the function that describes it."""
MULTIMODAL = frozenset({"gemma3", "gemma4", "idefics3", "mistral3", "qwen3_5", "qwen3_5_moe", "smolvlm"})
"""In these types of model, `text_config` describes a language model, and mlkit knows what happens around that."""
_LOADED_FOR_TEXT = frozenset(
    {"dots3_note", "emu3", "fuyu", "gemma3n", "gemma4_unified", "git", "got_ocr2", "llama4", "mllama"}
    | {"qwen4", "qwen4_exp", "qwen4_moe"}
)
"""transformers also loads these vision models as causal language models. Their adapters have that class's names."""
_WITH_TEXT_MODEL = ("idefics2", "idefics3", "smolvlm")
"""These hold their language model as `text_model`, and the others as `language_model`."""
_KERNEL_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


def describe(config: Config) -> ModelSpec:
    """Return the spec of the language model in a config. For an unknown family, the sizes are a guess."""
    text = text_config(config)
    is_wrapped = text is not config
    model_type = config.get("model_type")
    own_loss_because = _why_own_loss(config, text)
    is_other_vision_model = is_wrapped and "vision_config" in config and model_type not in _LOADED_FOR_TEXT
    is_multimodal = model_type in MULTIMODAL or (
        is_other_vision_model and not own_loss_because and "auto_map" not in config
    )
    if is_wrapped and "tie_word_embeddings" in config:
        text = {**text, "tie_word_embeddings": config["tie_word_embeddings"]}
    if is_wrapped and model_type not in MULTIMODAL:
        # Its language model may be of a known family, but mlkit does not know what the wrapper does around that.
        spec = unknown.describe(text, f"the {model_type} architecture has no hand-derived backward pass")
    else:
        spec = _describe_by_family(text)

    storage = storage_of(config, text)
    language_model = "text_model" if model_type in _WITH_TEXT_MODEL else "language_model"
    return replace(
        spec,
        backbone=f"model.{language_model}" if is_multimodal else spec.backbone,
        multimodal=is_multimodal,
        stored_dtype=str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch."),
        storage=storage,
        not_fused_because=spec.not_fused_because or _why_not_fused(spec, storage, text),
        own_loss_because=own_loss_because,
    )


def text_config(config: Config) -> Config:
    """Return the language model's own config, which a multimodal model nests under `text_config`."""
    inner = config.get("text_config")
    return inner if isinstance(inner, Mapping) else config


def _describe_by_family(text: Config) -> ModelSpec:
    """Describe a language model. One whose config lacks a key that its family needs is treated as unknown."""
    try:
        describe_family = FAMILIES.get(text["model_type"], unknown.describe)
        return describe_family(text)
    except KeyError as missing:
        return unknown.describe(text, f"the config has no {missing.args[0]}")


def _why_not_fused(spec: ModelSpec, storage: Storage, text: Config) -> str | None:
    """Return what keeps a model of a known family off the fused path, or None if nothing does."""
    if storage.reading == "packed":
        return f"the weights are in the {storage.name} format"
    if text.get("attention_dropout"):
        return "the model has attention dropout"
    for body in spec.bodies:
        if isinstance(body, MlpSpec | MoeSpec) and body.activation.name not in _KERNEL_ACTIVATIONS:
            return f"the MLP's activation is {body.activation.name}"
    return None


def _why_own_loss(config: Config, text: Config) -> str | None:
    """Return why only the model's own forward pass gives the right loss, or None if mlkit can compute it."""
    if config.get("is_encoder_decoder"):
        return "the model is an encoder-decoder"
    if not text.get("is_causal", True) or text.get("use_bidirectional_attention") in (True, "all"):
        return "the model's attention is not causal"
    if text.get("output_router_logits"):
        return "output_router_logits adds a router loss"
    return None
