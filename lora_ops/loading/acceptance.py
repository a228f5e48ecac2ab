"""Checks that mlkit can use a model, from its config and the names in its files.

`plan` shares these checks with the commands that load a model, so nothing here imports torch.
"""

import importlib.util
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lora_ops.architectures.parts import rope_scalings
from lora_ops.architectures.registry import text_config
from lora_ops.architectures.spec import AttentionSpec, ModelSpec
from lora_ops.architectures.storage import Storage
from lora_ops.choices import Quantization
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, Misconfigured, first_line
from mlkit_core.spelling import flag

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_GIVE_A_CAUSAL_MODEL = "Give a causal language model, such as a Llama, Qwen or Gemma."
_FORMAT_BY_TENSOR_NAME = {
    ".qweight": "GPTQ or AWQ",
    ".weight_packed": "compressed-tensors",
    ".weight_scale": "FP8 or FP4",
    ".weight_scale_inv": "FP8",
    ".weight.absmax": "bitsandbytes 4-bit",
    ".SCB": "bitsandbytes 8-bit",
    "_proj.scales": "quantized MLX",
}
"""Only a quantized checkpoint has tensors whose names end like this. Each ending gives away its format."""


def use_unquantized_hint() -> str:
    """Return the hint for a quantized checkpoint that mlkit cannot use."""
    return (
        "Give the unquantized model that it was made from, which its model card usually names. "
        f"With {flag('--quantize', 'nf4')}, that model also takes 4 bits for each weight."
    )


def require_readable_storage(storage: Storage, quantize: Quantization) -> None:
    """Raise unless weights in this format can be used on this machine, with the requested quantization."""
    stored_as = f"The model's weights are in the {storage.name} format"
    if storage.reading == "refused":
        raise BadInput("bad_model", f"{stored_as}, which mlkit cannot read.", use_unquantized_hint())
    if quantize != "none" and storage.reading in ("dequantized", "packed"):
        message = f"{stored_as}, so they cannot be quantized again."
        raise BadInput("bad_model", message, f"Leave {flag('--quantize')} out, or give the unquantized model.")

    missing = [_package_name(module) for module in storage.libraries if not is_installed(module)]
    if not missing:
        return
    if storage.reading == "packed":
        message = f"{stored_as}, which mlkit cannot read without {' and '.join(missing)}."
        hint = f"{use_unquantized_hint()} To try the slower general path instead, run: pip install {' '.join(missing)}"
        raise BadInput("bad_model", message, hint)
    message = f"{stored_as}, which needs the {missing[0]} library."
    hint = f"Give the unquantized model, or run: pip install {missing[0]}"
    raise Misconfigured("missing_dependency", message, hint)


def _package_name(module: str) -> str:
    """Return the name under which pip installs a module."""
    return module.replace("_", "-").replace(".", "-")


def warn_of_dequantizing(storage: Storage) -> None:
    """Warn if the checkpoint is quantized on disk, but will take its full size in memory."""
    if storage.reading != "dequantized":
        return
    message = f"The model's {storage.name} weights are dequantized, so they take as much memory as unquantized ones."
    if storage.quantizes_activations:
        message += " Activations are not quantized, so results differ from those of a server that does that."
    warnings.warn(message, stacklevel=1)


def is_installed(module: str) -> bool:
    """Return whether a module could be imported, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # The package that would hold the module is missing too.
        return False


def require_causal_model(name: str, config: Mapping[str, Any], spec: ModelSpec) -> None:
    """Raise unless transformers' own code builds a working causal language model from this config."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    model_type = config["model_type"]
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if spec.multimodal else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    has_causal_class = model_type in classes
    if not has_causal_class and has_own_model_code(config):
        raise needs_remote_code(name)
    if not has_causal_class or config.get("is_encoder_decoder"):
        message = f"{name} is a {model_type} model, which transformers does not load as a causal language model."
        raise BadInput("bad_model", message, _GIVE_A_CAUSAL_MODEL)
    is_decoder = config.get("is_decoder") or config.get("causal")
    if model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        message = f"{name} is a {model_type} encoder, which would see the very tokens that it is asked to predict."
        raise BadInput("bad_model", message, _GIVE_A_CAUSAL_MODEL)
    if spec.exact:
        _require_valid_attention(name, config, spec)


def _require_valid_attention(name: str, config: Mapping[str, Any], spec: ModelSpec) -> None:
    """Raise for a RoPE type or a number of heads that transformers would fail on only after loading has begun."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    hint = "Correct its config.json, or upgrade transformers if the model is newer than it."
    for scaling in rope_scalings(text_config(config)):
        if scaling not in ("default", *ROPE_INIT_FUNCTIONS):
            raise BadInput("bad_model", f"transformers does not know the RoPE type {scaling} of {name}.", hint)
    for body in spec.bodies:
        if isinstance(body, AttentionSpec) and body.heads % body.kv_heads != 0:
            message = f"The {body.heads} attention heads of {name} cannot share {body.kv_heads} key-value heads evenly."
            raise BadInput("bad_model", message, "Correct its config.json.")


def has_own_model_code(config: Mapping[str, Any]) -> bool:
    """Return whether the config names a causal language model class that comes with the checkpoint."""
    classes = config.get("auto_map")
    return isinstance(classes, Mapping) and "AutoModelForCausalLM" in classes


def needs_remote_code(name: str) -> BadInput:
    """Return the error for a model whose own Python code the user has not allowed to run."""
    message = f"{name} needs its own Python code to load."
    return BadInput("remote_code", message, f"Read that code, then pass {flag('--trust-remote-code')}.")


def require_permitted_weight_files(folder: Path, config: Mapping[str, Any]) -> None:
    """Raise if the config or the index names a weight file outside the folder that a server is confined to."""
    named = permitted(folder / (config.get("transformers_weights") or INDEX_FILE))
    if named.name.endswith(".index.json") and named.is_file():
        for shard in _shards_in(named):
            permitted(shard)


def _shards_in(index: Path) -> list[Path]:
    """Return the weight files that a safetensors index lists."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return [index.parent / name for name in sorted(set(weight_map.values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        message = f"{index} is not an index of safetensors files: {first_line(error)}."
        raise BadInput("bad_model", message, "Copy or download the file again.") from error


def require_usable_weight_files(folder: Path, spec: ModelSpec) -> None:
    """Raise if the names of a folder's files, or of their tensors, show that its weights cannot be loaded.

    A folder without any weights passes, since a config is enough for a plan.
    """
    files = list(folder.glob(SINGLE_FILE)) or list(folder.glob("model-*-of-*.safetensors"))
    index = folder / INDEX_FILE
    if not files:
        if not index.exists():
            require_no_foreign_weights(folder)
        return
    is_one_file = files[0].name == SINGLE_FILE
    if not is_one_file and index.is_file():
        files = _shards_in(index)

    names = [name for path in files for name in tensor_names(path)]
    if spec.storage.reading == "plain":
        require_no_unread_scales(str(folder), names)
    if spec.storage.method == "fp8":  # transformers reads weight_scale_inv, and not the weight_scale of other tools.
        require_no_unread_scales(str(folder), [name for name in names if name.endswith(".weight_scale")])

    needs_own_head = spec.exact and not spec.tied_embeddings
    has_head = any("lm_head." in name for name in names)
    if is_one_file and needs_own_head and not has_head:
        message = f"{folder} has no weights for lm_head.weight, so it may be a classifier or an embedding model."
        raise BadInput("bad_model", message, "Give a complete causal language model.")


def require_no_unread_scales(model_name: str, unread_tensors: list[str]) -> None:
    """Raise if tensors that would go unread belong to quantized weights, which are wrong without them."""
    for ending, format_name in _FORMAT_BY_TENSOR_NAME.items():
        if found := [name for name in unread_tensors if name.endswith(ending)]:
            message = (
                f"{model_name} has tensors in the {format_name} format, such as {min(found)}, "
                "and its config.json does not tell transformers how to read them."
            )
            raise BadInput("bad_model", message, use_unquantized_hint())


def quantized_modules(names: Iterable[str]) -> set[str]:
    """Return the modules whose tensors, going by these names, hold a quantized weight."""
    modules = set()
    for name in names:
        for ending in _FORMAT_BY_TENSOR_NAME:
            if name.endswith(ending):
                modules.add(name.removesuffix(ending))
    return modules


def require_no_foreign_weights(path: Path) -> None:
    """Raise if `path` is a GGUF file, or a folder whose weights are in some other kind of file than transformers'."""
    if path.suffix.lower() == ".gguf" or any(path.glob("*.gguf")):
        message = f"{path} holds a model in the GGUF format, which is llama.cpp's and which mlkit cannot read."
        raise BadInput("bad_model", message, use_unquantized_hint())
    if any(path.glob("pytorch_model*.bin")):
        message = f"{path} has its weights only in pickled .bin files, and mlkit reads a model from safetensors."
        hint = "Load it with transformers' from_pretrained, and call save_pretrained, which writes safetensors."
        raise BadInput("bad_model", message, hint)
    if any(path.glob("weights*.npz")) or any(path.glob("weights.*safetensors")):
        raise BadInput("bad_model", f"{path} holds a model in the MLX format.", use_unquantized_hint())
    if any(path.glob("consolidated*")):
        message = f"{path} holds only consolidated weights, which are in Mistral's or Meta's own format."
        raise BadInput("bad_model", message, "Give the same model in transformers' format, with a model.safetensors.")


def tensor_names(path: Path) -> list[str]:
    """Return the names in a safetensors file, reading only its header."""
    try:
        with safe_open(path, framework="numpy") as file:
            return list(file.keys())
    except FileNotFoundError as error:
        message = f"Cannot load the weights of {path.parent}, because {path.name} is missing."
        raise BadInput("bad_model", message, "Copy or download the file again.") from error
    except SafetensorError as error:
        message = f"{path} is not a whole safetensors file: {first_line(error)}."
        raise BadInput("bad_model", message, "Copy or download the file again.") from error
