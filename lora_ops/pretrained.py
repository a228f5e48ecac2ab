"""Finding a model and an adapter, and loading all of them but the weights."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lora_ops.presets import find_preset
from lora_ops.requests import ModelOptions
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, Misconfigured, MlkitError, NotFound, Unavailable, explain, first_line
from mlkit_core.store.registry import find_registered
from mlkit_core.store.runs import find_run

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A Hub id, or the absolute path of a folder."""
    adapter: Adapter | None
    trust_remote_code: bool

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig
        from transformers.utils import logging

        if not (sys.stderr and sys.stderr.isatty()):
            logging.disable_progress_bar()
        with self.loading("configuration"):
            return AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        """The adapter's own tokenizer if it has one, since that holds the template it was trained with."""
        from transformers import AutoTokenizer

        source = self._prefer_adapter("tokenizer_config.json")
        with self.loading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                source, config=self.config, trust_remote_code=self.trust_remote_code
            )
        # Where the files are missing, transformers builds a tokenizer that knows only its special tokens.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise BadInput("bad_model", f"{source} has no usable tokenizer.", "Add the model's tokenizer.json to it.")
        return tokenizer

    @property
    def adapter_folder(self) -> str | None:
        return str(self.adapter.folder) if self.adapter else None

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    def generation_config(self, own: Any) -> Any:
        """The adapter's generation settings, which name its stop tokens, or else the model's `own`."""
        from transformers import GenerationConfig

        source = self._prefer_adapter("generation_config.json")
        return own if source == self.name else GenerationConfig.from_pretrained(source)

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers and the Hub raise many kinds
            raise _explain_loading(error, self.name, part) from error

    def _prefer_adapter(self, file: str) -> str:
        return str(self.adapter.folder) if self.adapter and (self.adapter.folder / file).is_file() else self.name


def find_pretrained(options: ModelOptions, trust_remote_code: bool) -> Pretrained:
    """Check what can be checked without the network or a slow import."""
    options = _unregistered(options)
    adapter = _find_adapter(options.adapter) if options.adapter else None
    name = options.model or (adapter and adapter.config.get("base_model_name_or_path"))
    if not isinstance(name, str) or not name:
        hint = "Give a Hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder."
        raise BadInput("missing_argument", "--model is required.", hint)
    folder = permitted(name)
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        raise BadInput("bad_model", f"{name} holds an adapter, not a model.", "Pass it as --adapter.")
    if (folder / "config.json").is_file():
        name = str(folder.resolve())
    elif folder.exists():
        raise BadInput("bad_model", f"{name} is not a folder with a config.json.", "Give the model's folder.")
    elif preset := find_preset(name):
        name = preset.hub_id
    elif name.startswith((".", "~")) or folder.is_absolute() or name.count("/") > 1:
        raise NotFound("model_not_found", f"There is no folder {name}.", "Check the path, or give a Hub id as --model.")
    return Pretrained(name, adapter, trust_remote_code)


def _unregistered(options: ModelOptions) -> ModelOptions:
    """The model and the adapter that a registered name stands for."""
    entry = find_registered(options.model) if options.model and "/" not in options.model else None
    if entry and entry.url:
        raise BadInput("bad_model", f"{entry.name} is an endpoint, whose weights are not here.", "Give a local model.")
    return ModelOptions(model=entry.model, adapter=options.adapter or entry.adapter) if entry else options


def _find_adapter(name: str) -> Adapter:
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


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and ("out of memory" in str(error) or "allocate memory" in str(error))
    )


def explain_hub_error(error: BaseException, name: str, kind: str) -> MlkitError | None:
    """What the Hub's answer means, if one is behind `error`. `kind` is "model" or "data set"."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    kinds = {type(cause).__name__ for cause in causes}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if "GatedRepoError" in kinds:
        hint = "Accept its terms at https://huggingface.co, and set HF_TOKEN."
        return Misconfigured("hub_access_denied", f"The {kind} {name} is gated.", hint)
    if kinds & {"RepositoryNotFoundError", "HFValidationError", "DatasetNotFoundError"} or statuses & {401, 403, 404}:
        return NotFound(
            "model_not_found" if kind == "model" else "data_not_found",
            f"{name} is neither on this machine nor a {kind} that the Hub will give you.",
            f"Check the name; a private {kind} needs HF_TOKEN.",
        )
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectionError", "ConnectError", "ReadTimeout"}:
        message = f"The {kind} {name} is not in the local cache, and the Hub cannot be reached."
        return Unavailable("hub_unreachable", message, "Check the network and HF_HUB_OFFLINE, or give a local path.")
    return None


def _explain_loading(error: Exception, name: str, part: str) -> MlkitError:
    if is_out_of_memory(error):
        return explain(MemoryError())
    if (known := explain(error)).code != "internal_error":
        return known
    if "trust_remote_code" in str(error):
        message = f"{name} needs its own Python code to load."
        return BadInput("remote_code", message, "Read that code, then pass --trust-remote-code.")
    return explain_hub_error(error, name, "model") or BadInput(
        "bad_model",
        f"Cannot load the {part} of {name}: {first_line(error)}.",
        "Give a causal language model that transformers knows, with safetensors weights.",
    )
