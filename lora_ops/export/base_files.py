"""Carries the base model's config, tokenizer and processor files over into a merged model.

transformers rewrites a config in its newest form, which older releases and other runtimes misread: they lose
`rope_theta`, for one. Whatever reads the base model should read the merged one alike, so its files are kept as they
are, apart from what the merge has changed.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

from lora_ops.export.processor_files import write_processor_files
from lora_ops.loading.pretrained import IMAGE_SIZE_KEY, Pretrained

_COPIED_FILES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tekken.json",
)


def base_file(pretrained: Pretrained, name: str) -> Path | None:
    """Return the path of one of the base model's optional files, or None if it is absent or cannot be downloaded."""
    return pretrained.find_file(name, offline_ok=True)


def carry_over_base_files(pretrained: Pretrained, merged: PreTrainedModel, folder: Path) -> None:
    """Write the base model's small files into `folder`, replacing those that transformers has saved there."""

    def copy_json(name: str, edit: Callable[[dict[str, Any]], None]) -> None:
        if source := base_file(pretrained, name):
            content = json.loads(source.read_bytes())
            edit(content)
            (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    for name in _COPIED_FILES:
        if source := base_file(pretrained, name):
            shutil.copyfile(source, folder / name)
    write_processor_files(pretrained, pretrained.image_size, folder)
    tokenizer = pretrained.tokenizer
    copy_json("config.json", lambda config: _update_config(config, merged, pretrained.image_size))
    copy_json("chat_template.json", lambda content: content.update(chat_template=tokenizer.chat_template))
    copy_json("added_tokens.json", lambda tokens: _update_added_tokens(tokens, tokenizer))
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        copy_json(name, lambda config: _update_tokenizer_config(config, tokenizer))


def _update_config(config: dict[str, Any], merged: PreTrainedModel, image_size: int | None) -> None:
    """Give the base model's config.json the merged model's dtype, tying and vocabulary size, and no quantization."""
    text_config = config.get("text_config", config)
    config.pop("transformers_weights", None)  # The merged files have the usual names.
    for section in (config, text_config):
        section.pop("quantization_config", None)
        for key in ("dtype", "torch_dtype"):
            if key in section:
                section[key] = str(merged.dtype).removeprefix("torch.")
        section["tie_word_embeddings"] = bool(getattr(merged.config, "tie_word_embeddings", False))
    text_config["vocab_size"] = merged.config.get_text_config().vocab_size
    if image_size:
        config[IMAGE_SIZE_KEY] = image_size


def _update_added_tokens(token_ids: dict[str, int], tokenizer: PreTrainedTokenizerBase) -> None:
    last_base_id = max(token_ids.values(), default=0)
    token_ids.update(_tokens_added_after(tokenizer, last_base_id))


def _update_tokenizer_config(config: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> None:
    """Give one of the base tokenizer's JSON files the adapter's chat template, added tokens and special tokens."""
    if "chat_template" in config and isinstance(tokenizer.chat_template, str):
        config["chat_template"] = tokenizer.chat_template
    if added_tokens := config.get("added_tokens_decoder"):
        last_base_id = max(int(token_id) for token_id in added_tokens)
        for token_id in _tokens_added_after(tokenizer, last_base_id).values():
            added_tokens[str(token_id)] = _token_as_json(tokenizer.added_tokens_decoder[token_id])
    for name in ("bos_token", "eos_token", "pad_token"):
        base_token = config.get(name)
        if isinstance(base_token, dict):
            base_token = base_token["content"]
        token = getattr(tokenizer, name)
        if token and token != base_token:
            config[name] = token


def _tokens_added_after(tokenizer: PreTrainedTokenizerBase, last_base_id: int) -> dict[str, int]:
    """Return the ids of the tokens that the adapter has added, which follow the base model's last added token."""
    return {token: token_id for token, token_id in tokenizer.get_added_vocab().items() if token_id > last_base_id}


def _token_as_json(token: AddedToken) -> dict[str, Any]:
    """Return a token's entry for `added_tokens_decoder`. transformers writes the token's pickled state there too."""
    return dict(token.__getstate__())
