"""Saves a tiny model of any family in each form that a checkpoint can have."""

import copy
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedModel,
)

from tests.images import save_vision_model
from tests.models import FAMILIES, TOWERS, tiny_model
from tests.tokenizer import VOCABULARY, byte_tokenizer, favour_ascii
from tests.workspace import save_mxfp4_model

UNKNOWN_FAMILY = "gpt2"
"""mlkit has no description of this architecture, so it takes the general path."""
MULTIMODAL_TYPES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_text with experts": "gemma4",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "ministral3": "mistral3",
    "mistral": "mistral3",
}
"""These families are also the language model of a multimodal architecture, which has this `model_type`."""
IMAGE_TYPES = MULTIMODAL_TYPES | {"llama": "idefics3"}
"""These are saved with a processor too, and are shown images."""


def settings_for(family: str) -> dict:
    settings = dict(FAMILIES.get(family, {}))
    if "moe_intermediate_size" in settings:
        # On some CPUs, bitsandbytes dequantizes a width of 16 wrongly, and so differs from the Triton kernel.
        settings["moe_intermediate_size"] = 20
    if family == "gpt_oss":
        settings["intermediate_size"] = 36  # The reference's grouped matmul needs rows of a multiple of 16 bytes.
    return settings


def language_model(family: str, tied: bool = False) -> PreTrainedModel:
    model = tiny_model(family, **settings_for(family) | {"vocab_size": VOCABULARY, "tie_word_embeddings": tied})
    favour_ascii(model, byte_tokenizer())
    return model


def save_single_file(family: str, folder: Path) -> None:
    language_model(family).save_pretrained(folder)


def save_shards(family: str, folder: Path) -> None:
    """Save shards so small that a layer's tensors lie in several."""
    language_model(family).save_pretrained(folder, max_shard_size="10KB")


def save_tied(family: str, folder: Path) -> None:
    """Save a model whose head is its embeddings.

    With random weights, such a model repeats its last token whatever its adapter is. Negating half of the final norm
    takes that habit away, so that the replies show a wrong adapter.
    """
    model = language_model(family, tied=True)
    final_norms = ("model.norm.weight", "model.embedding_norm.weight", "transformer.ln_f.weight")
    (final_norm,) = [weight for name, weight in model.named_parameters() if name in final_norms]
    final_norm.data[::2] *= -1
    model.save_pretrained(folder)


def save_bfloat16(family: str, folder: Path) -> None:
    language_model(family).to(torch.bfloat16).save_pretrained(folder)


def save_multimodal(family: str, folder: Path) -> None:
    """Save the family's model with a vision tower beside it."""
    text_model = language_model(family)
    model_type = MULTIMODAL_TYPES[family]
    tower = copy.deepcopy(TOWERS[model_type.removesuffix("_moe")])
    config = AutoConfig.for_model(
        model_type, text_config=text_model.config.to_dict(), tie_word_embeddings=False, **tower
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder)


def save_with_processor(family: str, folder: Path) -> None:
    """Save a multimodal model with its own tokenizer and its processor."""
    sizes = {name: value for name, value in settings_for(family).items() if "vocab" not in name}
    save_vision_model(folder, IMAGE_TYPES[family], family, **sizes | {"tie_word_embeddings": False})


def save_prequantized(family: str, folder: Path) -> None:
    """Save the linear modules in bitsandbytes' NF4, as transformers does."""
    dense_folder = folder.with_name("dense")
    save_single_file(family, dense_folder)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(dense_folder, quantization_config=nf4, device_map="cpu").save_pretrained(
        folder
    )


def save_mxfp4(family: str, folder: Path) -> None:
    save_mxfp4_model(folder)


FORMS = {
    "single file": save_single_file,
    "shards": save_shards,
    "tied": save_tied,
    "bfloat16": save_bfloat16,
    "multimodal": save_multimodal,
    "with images": save_with_processor,
    "prequantized": save_prequantized,
    "mxfp4": save_mxfp4,
}


def save_checkpoint(family: str, form: str, folder: Path) -> None:
    """Save a model and its tokenizer."""
    FORMS[form](family, folder)
    if not (folder / "tokenizer.json").exists():
        byte_tokenizer().save_pretrained(folder)
