"""Reads what the files of a saved PEFT adapter say about it. torch is imported only to read tensors."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from safetensors import SafetensorError, safe_open

from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.spec import ModelSpec
from lora_ops.memory.streaming import needs_fused_path
from mlkit_core.errors import BadInput, NotFound, first_line
from mlkit_core.store.run_file import ADAPTER_WEIGHTS
from mlkit_core.text import decode_text
from mlkit_core.yaml_text import load_yaml

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_CONFIG = "adapter_config.json"
PICKLED_WEIGHTS = "adapter_model.bin"
SETTINGS_FILE = "mlkit_settings.yaml"
TOKENIZER_FILES = ("chat_template.jinja", "tokenizer*.json", "tokenizer.model", "special_tokens_map.json")
PEFT_PREFIX = "base_model.model."
Stamps = tuple[tuple[Path, int, int, int], ...]
"""Each stamp holds a file's path, inode, size and change time."""

# Each class that can load a language model names its modules in its own way, and so did older transformers.
_BACKBONE = re.compile(
    r"^(model\.language_model|language_model\.model|model)\.(?=layers\.|embed_tokens|norm\.|per_layer)"
)
_OLDER_NAMES = {r"^language_model\.lm_head": "lm_head", r"^(?=vision_tower|multi_modal_projector)": "model."}
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head|wte)\.(base_layer\.|token_adapter\.base_layer\.)?weight$")
_INITS_THAT_LEAVE_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    """Describes a LoRA adapter on disk, by its folder and the contents of its adapter_config.json."""

    folder: Path
    config: dict[str, Any]
    clearml_id: str | None = None
    """If the adapter came from ClearML, any machine can fetch it again by this reference."""
    weights_name: str = ADAPTER_WEIGHTS

    @property
    def weights_file(self) -> Path:
        return self.folder / self.weights_name

    @property
    def base_commit(self) -> str | None:
        """Return the base model's commit, if the config records one. Some tools write other text into that field."""
        revision = self.config.get("revision")
        return revision if isinstance(revision, str) and is_commit(revision) else None

    def read_tensors(self) -> dict[str, "Tensor"]:
        """Return the adapter's tensors by name, from either a safetensors file or a pickled one."""
        from safetensors.torch import load_file

        from lora_ops.loading.pickled_adapter import read_pickled_tensors

        is_pickled = self.weights_name == PICKLED_WEIGHTS
        return read_pickled_tensors(self.weights_file) if is_pickled else load_file(self.weights_file)

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Return each tensor's shape by name. Of a safetensors file, only the header is read."""
        if self.weights_name == PICKLED_WEIGHTS:
            return {name: list(tensor.shape) for name, tensor in self.read_tensors().items()}
        try:
            with safe_open(self.weights_file, framework="numpy") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 - not a dict
        except SafetensorError as error:
            message = f"{self.weights_file} is damaged: {first_line(error)}."
            raise BadInput("bad_adapter", message, "Copy or download it again.") from error

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return the settings that mlkit trained the adapter with. They are empty if another program trained it."""
        path = self.folder / SETTINGS_FILE
        try:
            return dict(load_yaml(decode_text(path.read_bytes()))) if path.is_file() else {}
        except (yaml.YAMLError, TypeError, ValueError) as error:
            message = f"Cannot read {path}: {first_line(error)}."
            raise BadInput("bad_adapter", message, "Restore or remove it.") from error

    @property
    def embedding_rows(self) -> int | None:
        """Return the vocabulary's size if the adapter was saved with the embeddings or the head, or else None."""
        return max((shape[0] for name, shape in self.shapes.items() if _EMBEDDING.search(name)), default=None)

    @property
    def initializes_from_base_weights(self) -> bool:
        """Return whether loading the adapter reads and rewrites the matrices that it adapts, as OLoRA and PiSSA do."""
        return self.config.get("init_lora_weights", True) not in _INITS_THAT_LEAVE_BASE_WEIGHTS

    @property
    def changes_base_weights(self) -> bool:
        """Return whether loading the adapter writes into any of the base model's own tensors."""
        return self.initializes_from_base_weights or not all("lora_" in name for name in self.shapes)

    @property
    def streaming_obstacle(self) -> str | None:
        """Return why this adapter needs resident weights, as a clause, or None if it does not."""
        if self.initializes_from_base_weights:
            return f"the adapter's initialization, {self.config['init_lora_weights']}, changes them as it loads"
        if self.config.get("layer_replication"):
            return "the adapter's layer_replication adds layers that the model's files do not have"
        if self.config.get("alora_invocation_tokens"):
            return needs_fused_path("an activated LoRA (aLoRA) runs only in the model's own forward pass")
        return None

    def digest(self) -> str:
        """Return a hash of all the adapter's files that affect its replies."""
        patterns = (ADAPTER_CONFIG, self.weights_name, *TOKENIZER_FILES, "generation_config.json")
        return _content_digest(file_stamps(self.folder, *patterns))

    def lora(self, spec: ModelSpec) -> LoraSpec:
        """Return the adapter's LoRA settings, with each adapted matrix's rank read from the saved shapes.

        lora_A has the shape (rank * experts, in_features), and lora_B the shape (out_features, rank * experts).
        """
        shapes = {renamed(name, spec).removeprefix(PEFT_PREFIX): shape for name, shape in self.shapes.items()}
        ranks = {}
        for name, linear in spec.named_linears(vocabulary=True):
            # PEFT wraps a parameter's owner once for each adapted parameter, so only the shapes tell them apart.
            owner = name.rpartition(".")[0]
            modules = (owner, f"{owner}.base_layer") if linear.is_parameter else (name,)
            for module in modules:
                a_shape = shapes.get(f"{module}.lora_A.weight")
                b_shape = shapes.get(f"{module}.lora_B.weight")
                if a_shape and b_shape and a_shape[1] == linear.in_features and b_shape[0] == linear.out_features:
                    ranks[name] = a_shape[0] // linear.experts
            if embedding_a_shape := shapes.get(f"{name}.lora_embedding_A"):
                ranks[name] = embedding_a_shape[0]
        lora = LoraSpec.from_peft(self.config, ranks)
        return replace(lora, trains_more=True) if self.embedding_rows else lora


def is_commit(revision: str) -> bool:
    """Return whether a revision is a full git commit hash, and not a branch or a tag."""
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def file_stamps(folder: Path, *patterns: str) -> Stamps:
    """Return a value that changes whenever one of the files that match `patterns` does.

    It is empty if `folder` is not absolute, since that is a Hub id and not a folder.
    """
    if not folder.is_absolute():
        return ()
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    stamps = []
    for path in paths:
        status = path.stat()
        stamps.append((path, status.st_ino, status.st_size, status.st_ctime_ns))
    return tuple(stamps)


@lru_cache(maxsize=64)
def _content_digest(stamps: Stamps) -> str:
    """Hash the files' names and contents. The cache is keyed by their stamps, so a changed file is read again."""
    digest = hashlib.sha256()
    for path, *_ in stamps:
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def renamed(key: str, spec: ModelSpec) -> str:
    """Return the name of an adapter's tensor or target on the model class that mlkit loads.

    The adapter may have been made on another class, or with an older transformers, which name their modules otherwise.
    """
    if not spec.exact:
        return key
    before, prefix, name = key.rpartition(PEFT_PREFIX)
    for pattern, replacement in _OLDER_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return before + prefix + _BACKBONE.sub(f"{spec.backbone}.", name)


def _require_peft_format(path: Path) -> None:
    """Raise if `path` is, or holds, an adapter in a format that other programs write."""
    hint = "Give an adapter in PEFT's format, or train one on the same data with mlkit."
    mlx_names = ("adapters.safetensors", "adapters.npz")
    if path.name in mlx_names or any((path / name).is_file() for name in mlx_names):
        raise BadInput("bad_adapter", f"{path} is an MLX adapter, which mlkit cannot read.", hint)
    if path.suffix.lower() == ".gguf" and path.is_file():
        raise BadInput("bad_adapter", f"{path} is in the GGUF format, which mlkit cannot read.", hint)


def read_adapter(folder: Path) -> Adapter:
    """Return the LoRA adapter in a folder, or raise an error that says what the folder holds or lacks instead."""
    weights_name = next((name for name in (ADAPTER_WEIGHTS, PICKLED_WEIGHTS) if (folder / name).is_file()), None)
    if weights_name is None:
        _require_peft_format(folder)
    if not (folder / ADAPTER_CONFIG).is_file():
        hint = "Give the output folder or the id or name of a finished run."
        raise NotFound("adapter_not_found", f"There is no {folder / ADAPTER_CONFIG}.", hint)
    if weights_name is None:
        message = f"{folder} has neither {ADAPTER_WEIGHTS} nor {PICKLED_WEIGHTS}."
        raise BadInput("bad_adapter", message, "Copy or download the whole adapter again.")
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except ValueError:
        config = None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        message = f"{folder / ADAPTER_CONFIG} does not describe a LoRA adapter."
        raise BadInput("bad_adapter", message, "Give a LoRA adapter saved by mlkit or PEFT.")
    return Adapter(folder.resolve(), config, weights_name=weights_name)
