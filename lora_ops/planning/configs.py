"""A model's config.json, found without transformers, whose import alone would take longer than the plan."""

import difflib
import json
from pathlib import Path
from typing import Any

from lora_ops.presets import PRESETS, SIZE_KEYS, find_preset
from lora_ops.pretrained import explain_hub_error, find_pretrained
from lora_ops.requests import ModelOptions
from mlkit_core.errors import BadInput, NotFound, first_line
from mlkit_core.text import decode_text


def find_config(model: str) -> tuple[str, dict[str, Any]]:
    """The model's Hub id or folder, and its configuration."""
    name = find_pretrained(ModelOptions(model=model), trust_remote_code=False).name
    if preset := find_preset(name):
        return preset.hub_id, preset.config()
    path = Path(name, "config.json") if Path(name).is_absolute() else _download(name)
    try:
        config = json.loads(decode_text(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise _unreadable(path, first_line(error)) from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise _unreadable(path, "it names no model_type")
    if isinstance(config.get("text_config"), dict):
        config |= config["text_config"]
    if odd := [
        key for key in SIZE_KEYS if config.get(key) is not None and not (type(config[key]) is int and config[key] > 0)
    ]:
        raise _unreadable(path, f"{odd[0]} is not a whole number above 0")
    return name, config


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    near = [key for key in PRESETS if name.upper().replace("-", "_") in key] or difflib.get_close_matches(
        name.upper(), PRESETS
    )
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the Hub's client raises many kinds
        if near and "/" not in name:
            raise NotFound(
                "model_not_found", f"{name} is not a preset.", f"Did you mean {' or '.join(near)}?"
            ) from error
        raise explain_hub_error(error, name, "model") or _unreadable(Path(name), first_line(error)) from error


def _unreadable(path: Path, reason: str) -> BadInput:
    return BadInput("bad_model", f"Cannot read {path}: {reason}.", "Give a transformers model, or a preset.")
