"""Describes the outputs that fill a folder: an adapter, a merged model, and an unfinished run's copy of its parent."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlkit_core.outputs.earlier import EarlierOutput, earlier_adapter, earlier_model
from mlkit_core.outputs.hashes import is_plain_file, unchanged_files
from mlkit_core.outputs.records import read_record
from mlkit_core.store.run_file import ADAPTER_WEIGHTS, PARENT_FOLDER, REFERENCE_FILE, RUN_FILE

TEMPLATES_FOLDER = "additional_chat_templates"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOKENIZER_EXTRAS = (
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "tekken.json",
    "vocab.json",
    "merges.txt",
)


@dataclass(frozen=True)
class OutputKind:
    """The file names that one kind of output uses."""

    name: str
    """This is the key in a folder's record, and what messages call the output."""
    needed_names: tuple[str, ...]
    """These file names must be free before the work begins."""
    loaded_names: tuple[str, ...]
    """Files with these names are also read when the output is loaded, whoever wrote them."""
    subfolders: tuple[str, ...]
    """The output may write into these subfolders, so they must not be links."""
    find_earlier: Callable[[Path], EarlierOutput] = lambda folder: EarlierOutput([], [])
    """This finds the output in a folder that has no record of it."""

    def present_files(self, folder: Path) -> list[str]:
        """Return the names of this output's files in the folder, edited or not. Nothing is hashed."""
        if entries := read_record(folder).get(self.name):
            return [name for name in entries if is_plain_file(folder, name)]
        return self.find_earlier(folder).present

    def own_files(self, folder: Path) -> list[str]:
        """Return the names of this output's files that are still as mlkit wrote them."""
        if entries := read_record(folder).get(self.name):
            return unchanged_files(folder, entries)
        return self.find_earlier(folder).untouched


ADAPTER = OutputKind(
    name="adapter",
    needed_names=("adapter_config.json", ADAPTER_WEIGHTS, *_TOKENIZER, "mlkit_settings.yaml", RUN_FILE),
    loaded_names=(*_TOKENIZER_EXTRAS, *PROCESSOR_FILES, REFERENCE_FILE),
    subfolders=(TEMPLATES_FOLDER, PARENT_FOLDER),
    find_earlier=earlier_adapter,
)
MERGED_MODEL = OutputKind(
    name="merged model",
    needed_names=("config.json", "model.safetensors", "model.safetensors.index.json", *_TOKENIZER),
    loaded_names=(*_TOKENIZER_EXTRAS, *PROCESSOR_FILES),
    subfolders=(TEMPLATES_FOLDER,),
    find_earlier=earlier_model,
)
PARENT_COPY = OutputKind(name="parent adapter", needed_names=(), loaded_names=(), subfolders=())
