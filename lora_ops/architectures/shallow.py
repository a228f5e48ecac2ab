"""A model's config with fewer layers, for measuring a large model at its true width."""

from typing import Any

from lora_ops.architectures.parts import Config
from lora_ops.architectures.registry import text_config

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_DROPOUTS = ("attn_pdrop", "embd_pdrop", "resid_pdrop")
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")


def shallow_config(config: Config, layers: list[int], vocabulary: int | None = None) -> dict[str, Any]:
    """The language model alone, unquantized and without dropout, with only the layers of these indices."""
    text = {key: value for key, value in text_config(config).items() if key != "quantization_config"}
    changes: dict[str, Any] = dict.fromkeys(text.keys() & _LAYER_COUNTS, len(layers))
    changes |= dict.fromkeys(text.keys() & _DROPOUTS, 0.0) | dict.fromkeys(_TOKEN_IDS, 0)
    for key in ("layer_types", "no_rope_layers"):
        if text.get(key):
            changes[key] = [text[key][index] for index in layers]
    if own := {int(key): sizes for key, sizes in (text.get("per_layer_config") or {}).items()}:
        changes["per_layer_config"] = {new: own[old] for new, old in enumerate(layers) if old in own}
    if len(layers) < next(text[key] for key in _LAYER_COUNTS if key in text):
        changes |= dict.fromkeys(text.keys() & {"num_kv_shared_layers"}, 0)
    if vocabulary:
        changes |= dict.fromkeys(text.keys() & {"vocab_size", "vocab_size_per_layer_input"}, vocabulary)
    return text | changes
