"""What a saved adapter's files say about it. No torch."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.spec import ModelSpec
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, NotFound, first_line
from mlkit_core.store.runs import find_run
from mlkit_core.text import decode_text

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SETTINGS_FILE = "mlkit_settings.yaml"
TOKENIZER_FILES = ("chat_template.jinja", "tokenizer*.json", "tokenizer.model", "special_tokens_map.json")
PEFT_PREFIX = "base_model.model."

# Each class that can load a language model names its modules in its own way, and so did older transformers.
_BACKBONE = re.compile(
    r"^(model\.language_model|language_model\.model|model)\.(?=layers\.|embed_tokens|norm\.|per_layer)"
)
_OLDER_NAMES = {r"^language_model\.lm_head": "lm_head", r"^(?=vision_tower|multi_modal_projector)": "model."}
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head|wte)\.(base_layer\.|token_adapter\.base_layer\.)?weight$")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        try:
            with safe_open(self.folder / ADAPTER_WEIGHTS, framework="numpy") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 - not a dict
        except SafetensorError as error:
            message = f"{self.folder / ADAPTER_WEIGHTS} is damaged: {first_line(error)}."
            raise BadInput("bad_adapter", message, "Copy or download it again.") from error

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that it was trained with, if mlkit trained it."""
        path = self.folder / SETTINGS_FILE
        try:
            return dict(yaml.safe_load(decode_text(path.read_bytes()))) if path.is_file() else {}
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise BadInput(
                "bad_adapter", f"Cannot read {path}: {first_line(error)}.", "Restore or remove it."
            ) from error

    @property
    def embedding_rows(self) -> int | None:
        """The size of the vocabulary, if it was saved with the embeddings or the head."""
        return max((shape[0] for name, shape in self.shapes.items() if _EMBEDDING.search(name)), default=None)

    @property
    def changes_base_weights(self) -> bool:
        """Whether loading it writes into the base model's own tensors, as OLoRA's and PiSSA's initialization does."""
        plain_init = self.config.get("init_lora_weights", True) in (True, False, "gaussian", "eva", "orthogonal")
        return not plain_init or not all("lora_" in name for name in self.shapes)

    def lora(self, spec: ModelSpec) -> LoraSpec:
        shapes = {renamed(name, spec).removeprefix(PEFT_PREFIX): shape for name, shape in self.shapes.items()}
        ranks = {}
        for name, linear in spec.named_linears(vocabulary=True):
            # PEFT wraps a parameter's owner once for each adapted parameter, so only the shapes tell them apart.
            owner = name.rpartition(".")[0]
            for module in (owner, f"{owner}.base_layer") if linear.is_parameter else (name,):
                a, b = (shapes.get(f"{module}.lora_{matrix}.weight") for matrix in "AB")
                if a and b and (a[1], b[0]) == (linear.in_features, linear.out_features):
                    ranks[name] = a[0] // linear.experts
        lora = LoraSpec.from_peft(self.config, ranks)
        return replace(lora, trains_more=True) if self.embedding_rows else lora


def renamed(key: str, spec: ModelSpec) -> str:
    """An adapter's tensor or target as it is named on the class that mlkit loads, whichever class it was made on."""
    if not spec.exact:
        return key
    before, prefix, name = key.rpartition(PEFT_PREFIX)
    for pattern, replacement in _OLDER_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return before + prefix + _BACKBONE.sub(f"{spec.backbone}.", name)


def find_adapter(name: str) -> Adapter:
    """By its folder, or by the id of the run that trained it."""
    folder = permitted(name)
    if name.startswith("local-") and not folder.exists():
        run = find_run(name)
        if run.status != "completed":
            message = f"The run {name} has no adapter: its status is {run.status}."
            raise BadInput("run_unfinished", message, "Let it finish, or continue it with optimize train --resume.")
        if run.replaced_by:
            message = f"The adapter of {name} was overwritten by the run {run.replaced_by}."
            raise NotFound("adapter_not_found", message, "Use that run, or train again into another --output.")
        folder = permitted(run.output)
    if not (folder / ADAPTER_CONFIG).is_file():
        hint = "Give the output folder or the task id of a finished run."
        raise NotFound("adapter_not_found", f"There is no {folder / ADAPTER_CONFIG}.", hint)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise BadInput("bad_adapter", f"{folder} has no {ADAPTER_WEIGHTS}.", "Save the adapter as safetensors.")
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except ValueError:
        config = None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        message = f"{folder / ADAPTER_CONFIG} does not describe a LoRA adapter."
        raise BadInput("bad_adapter", message, "Give a LoRA adapter saved by mlkit or PEFT.")
    return Adapter(folder.resolve(), config)
