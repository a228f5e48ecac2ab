"""Prepares a model or an adapter so that llama.cpp's converters keep what was trained, and runs them."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft.utils.other import get_pattern_key
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from lora_ops.architectures.gguf import may_predict_several_tokens
from lora_ops.chat.parsing import ReplyParser
from lora_ops.choices import CONVERTER_TYPES, GgufType, Quantization
from lora_ops.export import llama_cpp
from lora_ops.export.base_files import base_file
from lora_ops.export.chat_formats import ChatFormat
from lora_ops.export.decoding import GreedyDecoding, read_decoding
from lora_ops.export.merge import save_merged
from lora_ops.export.modelfile import require_nameable
from lora_ops.export.unused_tensors import saved_tensor_names
from lora_ops.export.vocabulary import match_tokenization, warn_of_base_tokenization
from lora_ops.inference.generation_config import stop_token_ids
from lora_ops.loading.adapter_files import ADAPTER_CONFIG, PEFT_PREFIX, Adapter
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.errors import BadInput, Failed
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.store.run_file import ADAPTER_WEIGHTS

_PLAIN_PROMPTS = ["Once upon a time"]
"""Tokenization is checked on these prompts if the model has no chat template."""


def convert_model(
    pretrained: Pretrained,
    target: Path,
    gguf_type: GgufType,
    quantize: Quantization,
    chat: ChatFormat | None,
    scratch: Path,
    progress: Progress,
) -> GreedyDecoding:
    """Write the merged model to the GGUF file `target`, and return the decoding settings that its Modelfile needs."""
    require_nameable(target.name)
    folder = scratch / "merged" / target.stem
    progress.note("Merging the adapter" if pretrained.adapter else f"Loading {pretrained.name}")
    merged = save_merged(pretrained, folder, "float32", quantize, progress)

    if chat:
        _write_chat_format(pretrained.tokenizer, chat, folder)
    prompts = chat.sample_prompts() if chat else _PLAIN_PROMPTS
    _update_json(folder / "tokenizer_config.json", match_tokenization(pretrained, prompts, progress))
    decoding = read_decoding(pretrained, folder, merged.stop_ids, progress)
    _update_json(folder / "generation_config.json", decoding.converter_settings())

    progress.note(f"Converting to {gguf_type} with llama.cpp")
    log = scratch / "log"
    converter = llama_cpp.find_converter(llama_cpp.MODEL_CONVERTER)
    options = _mtp_options(pretrained, folder, converter, progress)
    if gguf_type in CONVERTER_TYPES:
        llama_cpp.run(converter, [folder, "--outfile", target, "--outtype", gguf_type, *options], log, progress)
    else:
        # The converter cannot write this type, so llama-quantize makes it from a float32 file.
        unquantized = scratch / "whole.gguf"
        llama_cpp.run(converter, [folder, "--outfile", unquantized, "--outtype", "f32", *options], log, progress)
        llama_cpp.run(llama_cpp.find_quantizer(), [unquantized, target, gguf_type.upper()], log, progress)
    return decoding


def convert_projector(target: Path, projector: Path, scratch: Path, progress: Progress) -> bool:
    """Write the vision tower of the model that `convert_model` has just merged. Return False if llama.cpp cannot."""
    progress.note("Converting the vision tower with llama.cpp")
    # The converter adds its prefix to a name that lacks it, so the file is made in an empty folder and then moved.
    folder = scratch / "projector"
    folder.mkdir()
    arguments: list[str | Path] = [scratch / "merged" / target.stem, "--mmproj", "--outtype", "f16"]
    arguments += ["--outfile", folder / "mmproj.gguf"]
    try:
        llama_cpp.run(llama_cpp.find_converter(llama_cpp.MODEL_CONVERTER), arguments, scratch / "log", progress)
    except Failed as error:
        progress.warn(f"The GGUF is for text only, because the vision tower could not be converted. {error.message}")
        return False
    (written,) = folder.glob("*.gguf")
    written.rename(projector)
    return True


def convert_adapter(
    pretrained: Pretrained, target: Path, gguf_type: GgufType, scratch: Path, progress: Progress
) -> None:
    """Write the adapter alone to the GGUF file `target`. Only the base model's config is needed for that."""
    assert pretrained.adapter is not None
    _require_plain_lora(pretrained.adapter)
    _warn_of_new_stop_token(pretrained, progress)
    # Only the template's markup matters here, so the system prompt is left out.
    chat = ChatFormat(pretrained.tokenizer, None, Progress()) if pretrained.tokenizer.chat_template else None
    warn_of_base_tokenization(pretrained, chat.sample_prompts() if chat else _PLAIN_PROMPTS, progress)

    base = scratch / "base"
    base.mkdir(parents=True)
    with pretrained.loading("configuration"):
        config = json.loads(Path(str(base_file(pretrained, "config.json"))).read_bytes())
    (base / "config.json").write_text(json.dumps(for_adapter_converter(config)))

    folder = scratch / "adapter" / target.stem
    folder.mkdir(parents=True)
    save_file(_tensors_for_one_alpha(pretrained.adapter), folder / ADAPTER_WEIGHTS)
    adapter_config = pretrained.adapter.config | {"base_model_name_or_path": None}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter_config))
    progress.note(f"Converting to {gguf_type} with llama.cpp")
    arguments: list[str | Path] = [folder, "--base", base, "--outfile", target, "--outtype", gguf_type]
    llama_cpp.run(llama_cpp.find_converter(llama_cpp.ADAPTER_CONVERTER), arguments, scratch / "log", progress)


def _mtp_options(pretrained: Pretrained, merged: Path, converter: Path, progress: Progress) -> list[str]:
    """Return the converter's options that leave out a Qwen3.5's layers for multi-token prediction.

    Ollama cannot load a GGUF that has them. Nor can llama.cpp load one whose config.json promised them and whose
    weights lacked them, as those that transformers has saved do.
    """
    if not may_predict_several_tokens(pretrained.config.model_type):
        return []
    if "--no-mtp" not in converter.read_text(encoding="utf-8"):  # An older converter always leaves them out.
        return []
    if any("mtp" in name.split(".") for name in saved_tensor_names(merged)):
        progress.warn(
            "The GGUF leaves out the layers for multi-token prediction, since Ollama cannot load a file that has them. "
            "They only speed up decoding. "
            f"To keep them, run {command('optimize merge')} and convert its output with llama.cpp."
        )
    return ["--no-mtp"]


def _warn_of_new_stop_token(pretrained: Pretrained, progress: Progress) -> None:
    """Warn if replies end with a token that the base model's GGUF will not stop on."""
    parser = ReplyParser(pretrained.tokenizer)
    base = replace(pretrained, adapter=None)
    if base_file(base, "generation_config.json"):
        base_config = GenerationConfig.from_pretrained(base.name, revision=base.commit)
    else:
        base_config = GenerationConfig()
    base_stop_ids = stop_token_ids(base_config, base.tokenizer)
    for token_id in set(parser.stop_ids) - set(base_stop_ids):
        progress.warn(
            f"The replies end with {parser.stop_token}, which the base model does not stop on and a GGUF adapter "
            f"cannot record. Pass llama-server --override-kv tokenizer.ggml.eos_token_id=int:{token_id}"
        )


def for_adapter_converter(config: dict[str, Any]) -> dict[str, Any]:
    """Return the base model's config in a form that llama.cpp's adapter converter reads correctly.

    The converter reads the config through transformers, which renames the layer type "attention". The converter then
    takes those layers for Mamba's, and the adapter fits no base model. With a model type that transformers does not
    know, the converter reads the file as it stands.
    """
    layer_types = config.get("layer_types") or ()
    if "attention" in layer_types:
        return config | {"model_type": "as-written"}
    return config


def _write_chat_format(tokenizer: PreTrainedTokenizerBase, chat: ChatFormat, folder: Path) -> None:
    """Put the chat template, the stop token and the BOS setting into the tokenizer's files in `folder`.

    The converter reads only one stop token, from tokenizer_config.json, and none from generation_config.json.
    """
    changes: dict[str, Any] = {
        "chat_template": chat.jinja,
        "eos_token": ReplyParser(tokenizer).stop_token or tokenizer.eos_token,
        "add_bos_token": chat.adds_bos,
    }
    if not chat.adds_bos:
        # llama.cpp would add the BOS that the tokenizer's post-processor adds, and that training never saw.
        _update_json(folder / "tokenizer.json", {"post_processor": None})
    _update_json(folder / "tokenizer_config.json", changes)
    (folder / "chat_template.jinja").write_text(chat.jinja, encoding="utf-8")


def _update_json(path: Path, changes: dict[str, Any]) -> None:
    content = json.loads(path.read_bytes())
    path.write_text(json.dumps(content | changes), encoding="utf-8")


def _require_plain_lora(adapter: Adapter) -> None:
    """Raise if the adapter has anything but LoRA's A and B matrices on linear modules or embeddings."""
    config = adapter.config
    obstacles = {
        "is DoRA": config.get("use_dora"),
        "adapts a MoE's experts": config.get("target_parameters"),
        "changes whole weights or rows of the embeddings": adapter.changes_base_weights,
        "has biases": config.get("lora_bias"),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            message = f"A GGUF adapter holds only LoRA's two matrices, and this adapter {obstacle}."
            raise BadInput("bad_adapter", message, f"Export the merged model, with {flag('--format', 'gguf')}.")


def _tensors_for_one_alpha(adapter: Adapter) -> dict[str, Tensor]:
    """Return the adapter's tensors, with rsLoRA's scale and any `alpha_pattern` folded into each B.

    llama.cpp knows only one alpha, and scales every update by that alpha over the rank.
    """
    tensors = dict(adapter.read_tensors())
    default_alpha = adapter.config["lora_alpha"]
    alpha_pattern = adapter.config.get("alpha_pattern") or {}
    for name, tensor in tensors.items():
        module, _, matrix = name.removeprefix(PEFT_PREFIX).rpartition(".lora_")
        if matrix in ("B.weight", "embedding_B"):
            alpha = alpha_pattern.get(get_pattern_key(alpha_pattern.keys(), module), default_alpha)
            rank = tensor.shape[1]
            rslora_scale = math.sqrt(rank) if adapter.config.get("use_rslora") else 1
            tensors[name] = tensor.float() * (alpha / default_alpha * rslora_scale)
    return tensors
