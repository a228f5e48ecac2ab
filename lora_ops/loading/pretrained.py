"""Finds a model and its adapter by their names, and loads everything about them except the weights.

transformers is imported only when it is needed, because its import is slow.
"""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.presets import find_preset
from lora_ops.architectures.registry import describe
from lora_ops.architectures.spec import ModelSpec
from lora_ops.data.images import ImageLayout, Size
from lora_ops.failures import explain_hub_error, is_out_of_memory
from lora_ops.loading.acceptance import (
    has_own_model_code,
    is_installed,
    needs_remote_code,
    require_causal_model,
    require_no_foreign_weights,
    require_permitted_weight_files,
    require_usable_weight_files,
    use_unquantized_hint,
)
from lora_ops.loading.adapter_files import ADAPTER_CONFIG, Adapter
from lora_ops.loading.adapter_lookup import find_adapter
from lora_ops.loading.base_fingerprint import warn_if_base_has_changed
from mlkit_core.confinement import is_confined, permitted
from mlkit_core.errors import BadInput, MlkitError, NotFound, explain, first_line
from mlkit_core.spelling import flag
from mlkit_core.store.registry import find_registered
from mlkit_core.text import shortened

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

    from lora_ops.loading.image_processor import ImageProcessor

IMAGE_SIZE_KEY = "mlkit_image_size"
"""A merged model's config.json keeps its adapter's image size under this key."""


@dataclass(frozen=True)
class Pretrained:
    """A base model and an optional adapter. Their config and tokenizer are loaded when first used."""

    name: str
    """This is a Hub id, or the absolute path of a folder."""
    adapter: Adapter | None
    trust_remote_code: bool
    revision: str | None = None
    """This is the branch, tag or commit of a model on the Hub. None means its main branch."""

    @cached_property
    def commit(self) -> str | None:
        """Return the commit that the revision stands for now, or None for a folder. Every file comes from it."""
        if Path(self.name).is_absolute():
            if self.adapter:
                warn_if_base_has_changed(self.adapter, self.name)
            return None
        from huggingface_hub import hf_hub_download

        with self.loading("configuration"):
            # The Hub's cache keeps each file in a folder that is named after its commit.
            commit = Path(hf_hub_download(self.name, "config.json", revision=self.revision)).parent.name
        if self.adapter and _is_base_of(self.name, self.adapter) and self.adapter.base_commit not in (None, commit):
            warnings.warn(
                f"The adapter was trained on revision {self.adapter.base_commit} of {self.name}, so on revision "
                f"{commit} its results may differ.",
                stacklevel=1,
            )
        return commit

    @cached_property
    def config(self) -> "PreTrainedConfig":
        """Load the base model's config."""
        from transformers import AutoConfig
        from transformers.utils import logging

        if not (sys.stderr and sys.stderr.isatty()):
            logging.disable_progress_bar()
        with self.loading("configuration"):
            return AutoConfig.from_pretrained(self.name, revision=self.commit, trust_remote_code=self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """Load the adapter's tokenizer, which has the trained chat template, or else the base model's."""
        from transformers import AutoTokenizer

        source = self._source_of("tokenizer_config.json")
        revision = self.commit if source == self.name else None
        with self.loading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                source,
                revision=revision,
                config=self.config,
                trust_remote_code=self.trust_remote_code,
                # transformers prefers mistral-common's tokenizer, which has neither offsets nor a chat template.
                mistral_format=False,
            )
        # Where the files are missing, transformers builds a tokenizer that knows only its special tokens.
        is_usable = tokenizer.is_fast and len(tokenizer) > len(tokenizer.added_tokens_decoder)
        if not is_usable:
            raise BadInput("bad_model", f"{source} has no usable tokenizer.", "Add the model's tokenizer.json to it.")
        if self.spec.multimodal and not tokenizer.chat_template:
            tokenizer.chat_template = self._processors_template()
        return tokenizer

    @cached_property
    def image_processor(self) -> "ImageProcessor":
        """Return the base model's processor, or the one that another program has saved with the adapter."""
        from lora_ops.loading.image_processor import ImageProcessor

        sources = [self._source_of(name) for name in ("preprocessor_config.json", "processor_config.json")]
        source = self.name if self.recorded else next((each for each in sources if each != self.name), self.name)
        return ImageProcessor(
            source=source,
            revision=self.commit if source == self.name else None,
            trust_remote_code=self.trust_remote_code,
            model_type=self.config.model_type,
            placeholder_id=getattr(self.config, "image_token_id", -1),
        )

    def image_layouts(self, sizes: Sequence[Size], max_side: int | None) -> Mapping[Size, ImageLayout | str]:
        """Return how a prompt spells an image of each size, or a clause that says why the model cannot take it."""
        if not self.spec.multimodal:
            reason = f"it has an image, and mlkit can give {self.name} only text. Choose a vision model"
            return dict.fromkeys(sizes, reason)
        return self.image_processor.layouts(sizes, max_side)

    @property
    def adapter_folder(self) -> str | None:
        return str(self.adapter.folder) if self.adapter else None

    @property
    def recorded(self) -> dict[str, Any]:
        """Return the settings that the adapter was trained with, or none if there is no adapter."""
        return self.adapter.settings if self.adapter else {}

    @property
    def image_size(self) -> int | None:
        """Return the image size that the adapter was trained with, or else an adapter that is merged into the model."""
        size: int | None = self.recorded.get("image_size") or getattr(self.config, IMAGE_SIZE_KEY, None)
        return size

    @cached_property
    def spec(self) -> ModelSpec:
        """Return mlkit's description of the architecture."""
        return describe(self.config.to_dict())

    @property
    def lora(self) -> LoraSpec | None:
        """Return the adapter's rank, targets and other LoRA settings, or None if there is no adapter."""
        return self.adapter.lora(self.spec) if self.adapter else None

    def require_loadable(self) -> None:
        """Raise if the config, or the names in a local model's files, show that the model cannot be loaded."""
        config = self.config.to_dict()
        if not (self.trust_remote_code and has_own_model_code(config)):
            require_causal_model(self.name, config, self.spec)
        folder = Path(self.name)
        if not folder.is_absolute():
            return
        if is_confined():
            require_permitted_weight_files(folder, config)
        if not config.get("transformers_weights"):
            require_usable_weight_files(folder, self.spec)

    def token_id(self, token: str) -> int:
        """Return the id of a token that the user wants to train, or raise if the tokenizer lacks it."""
        token_id = self.tokenizer.get_vocab().get(token)
        if token_id is None:
            raise BadInput(
                "invalid_argument", f"The tokenizer has no token {token}.", f"Check {flag('--train-tokens')}."
            )
        return int(token_id)

    def find_file(self, file_name: str, *, offline_ok: bool = False) -> Path | None:
        """Return the path of one of the base model's files, downloading it if need be, or None if it has no such file.

        With `offline_ok`, a file also counts as absent if it is not cached and the Hub cannot be reached.
        Both options that this passes to transformers are private.
        """
        from transformers.utils import cached_file

        path = cached_file(
            self.name,
            file_name,
            revision=self.commit,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=not offline_ok,
        )
        return Path(path) if path else None

    def generation_config(self, default: "GenerationConfig") -> "GenerationConfig":
        """Return the adapter's generation config, which names its stop tokens, or `default` if it has none."""
        from transformers import GenerationConfig

        source = self._source_of("generation_config.json")
        return default if source == self.name else GenerationConfig.from_pretrained(source)

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        """Turn any error within the block into one that says which `part` of the model failed to load."""
        try:
            yield
        except Exception as error:  # transformers and the Hub raise many kinds.
            raise _explain_loading_error(error, self, part) from error

    def _processors_template(self) -> str | None:
        """Return the chat template that an older multimodal model keeps only for its processor."""
        path = self.find_file("chat_template.json", offline_ok=True)
        with self.loading("chat template"):
            return json.loads(path.read_bytes())["chat_template"] if path else None

    def _source_of(self, file: str) -> str:
        """Return the adapter's folder if it has this file, and otherwise the base model's name."""
        if self.adapter and (self.adapter.folder / file).is_file():
            return str(self.adapter.folder)
        return self.name


def find_pretrained(
    model: str | None, adapter_name: str | None = None, trust_remote_code: bool = False, revision: str | None = None
) -> Pretrained:
    """Resolve the names of a model and an adapter, checking what needs neither the network nor a slow import.

    `model` is a Hub id, a folder, a preset or a registered name. It and the revision default to the adapter's.
    """
    registered = find_registered(model) if model and "/" not in model else None
    if registered:
        if registered.url:
            raise BadInput("bad_model", f"{model} is an endpoint, whose weights are not here.", "Give a local model.")
        model = registered.model
        adapter_name = adapter_name or registered.adapter
    adapter = find_adapter(adapter_name) if adapter_name else None
    if adapter and not model:
        model = adapter.config.get("base_model_name_or_path")
    if not isinstance(model, str) or not model:
        hint = (
            "Give a Hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder. "
            f"Or give {flag('--adapter')}, since an adapter names its own base model."
        )
        raise BadInput("missing_argument", f"{flag('--model')} is required.", hint)

    name = _hub_id_or_folder(model)
    if revision and Path(name).is_absolute():
        message = f"{flag('--revision')} is for a model on the Hub, and {name} is a folder."
        raise BadInput("invalid_argument", message, f"Leave {flag('--revision')} out, or give the model's Hub id.")
    if not revision and adapter and _is_base_of(name, adapter):
        revision = adapter.base_commit
    return Pretrained(name, adapter, trust_remote_code, revision)


def _hub_id_or_folder(name: str) -> str:
    """Return the absolute path of the model's folder, or else its Hub id. Raise if the name can be neither."""
    folder = permitted(name)
    if (folder / "config.json").is_file():
        return str(folder.resolve())
    if (folder / ADAPTER_CONFIG).is_file():
        raise BadInput("bad_model", f"{name} holds an adapter, not a model.", f"Pass it as {flag('--adapter')}.")
    if folder.exists():
        require_no_foreign_weights(folder)
        raise BadInput("bad_model", f"{name} is not a folder with a config.json.", "Give the model's folder.")
    if preset := find_preset(name):
        return preset.hub_id
    looks_like_path = name.startswith((".", "~")) or folder.is_absolute() or name.count("/") > 1
    if looks_like_path:
        hint = f"Check the path, or give a Hub id as {flag('--model')}."
        raise NotFound("model_not_found", f"There is no folder {name}.", hint)
    return name


def _is_base_of(name: str, adapter: Adapter) -> bool:
    """Return whether the adapter names this model on the Hub, where case does not matter."""
    base_name = str(adapter.config.get("base_model_name_or_path"))
    return not Path(name).is_absolute() and name.lower() == base_name.lower()


def _explain_loading_error(error: Exception, pretrained: Pretrained, part: str) -> MlkitError:
    """Return the error to show for one that transformers or the Hub raised while loading `part`."""
    name = pretrained.name
    if is_out_of_memory(error):
        return explain(MemoryError())
    known = explain(error)
    if known.code != "internal_error":
        return known
    if "trust_remote_code" in str(error):
        return needs_remote_code(name)
    if from_hub := explain_hub_error(error, name, "model"):
        return from_hub
    if part == "tokenizer" and (missing_library := _explain_missing_sentencepiece(error, name)):
        return missing_library
    reason = first_line(error)
    if part == "configuration":
        # A config's validator gives its own name on the first line, and the reason on the next.
        first_paragraph = str(error).split("\n\n")[0]
        reason = shortened(" ".join(first_paragraph.split()), 300).rstrip(".")
        hint = "Check its config.json, or upgrade transformers if the model is newer than it."
    elif part == "weights" and pretrained.spec.storage.reading != "plain":
        part = f"{pretrained.spec.storage.name} weights"
        hint = use_unquantized_hint()
    elif "ignore_mismatched_sizes" in reason:
        reason = "some of its tensors do not have the shapes that its config.json gives"
        hint = "Give the config.json that belongs to these weights."
    elif part == "weights":
        hint = "Give a complete model in safetensors files. mlkit reads no weights from .bin or GGUF files."
    else:
        hint = "Give a causal language model that transformers knows."
    return BadInput("bad_model", f"Cannot load the {part} of {name}: {reason}.", hint)


def _explain_missing_sentencepiece(error: Exception, name: str) -> MlkitError | None:
    """Return an error that names sentencepiece, if the tokenizer failed to load for lack of it.

    Without sentencepiece, transformers takes a tokenizer.model for tiktoken's, and asks for that library.
    """
    if is_installed("sentencepiece") and is_installed("google.protobuf"):
        return None
    folder = Path(name)
    if folder.is_absolute():
        needs_sentencepiece = any(folder.glob("*.model")) and not (folder / "tokenizer.json").exists()
    else:
        clues = ("sentencepiece", "tiktoken", "protobuf", "tokenizer.model")
        needs_sentencepiece = any(clue in str(error).lower() for clue in clues)
    if not needs_sentencepiece:
        return None
    message = f"{name} has no tokenizer.json, and its SentencePiece tokenizer needs libraries that are not installed."
    return BadInput("bad_model", message, "Run: pip install sentencepiece protobuf")
