"""Refuses, before the work begins, an output that cannot be written or that would harm an input."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lora_ops.data.sources import as_list
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.confinement import is_same_file, permitted
from mlkit_core.errors import BadInput
from mlkit_core.files import is_empty
from mlkit_core.outputs.kinds import ADAPTER, MERGED_MODEL, TEMPLATES_FOLDER
from mlkit_core.outputs.records import RECORD_FILE
from mlkit_core.spelling import flag
from mlkit_core.store.registry import Registered

_LOADED_SUFFIXES = (".safetensors", ".bin", ".model", ".tiktoken", ".jinja", ".py")
_LOADED_NAMES = {
    RECORD_FILE,
    *ADAPTER.needed_names,
    *ADAPTER.loaded_names,
    *MERGED_MODEL.needed_names,
    *MERGED_MODEL.loaded_names,
}


@dataclass(frozen=True)
class Inputs:
    """The files and folders on this machine that a command reads."""

    data: Sequence[Path]
    """These hold the data, the chat template and the settings. A folder is read with all that is below it."""
    model_folders: Sequence[Path]
    """These hold the model and the adapter."""

    @classmethod
    def of(cls, pretrained: Pretrained | Registered, *located: str | Sequence[str] | None) -> Self:
        """Collect the absolute paths among a model and some sources of data. Hub ids and the like are ignored."""
        sources = [Path(source) for group in located for source in as_list(group)]
        folders = []
        if isinstance(pretrained, Pretrained):
            folders = [Path(name) for name in (pretrained.name, pretrained.adapter_folder) if name]
        return cls(
            data=[path for path in sources if path.is_absolute()],
            model_folders=[path for path in folders if path.is_absolute()],
        )

    def require_outside(self, output: Path) -> None:
        """Refuse an output in the Hub's cache, or in a folder of data, where it would be read as data."""
        from huggingface_hub.constants import HF_HUB_CACHE

        if output.is_relative_to(Path(HF_HUB_CACHE).resolve()):
            raise _bad_output(f"{output} is in the Hub's cache, which holds downloaded models.")
        for source in self.data:
            if source.is_dir() and output.is_relative_to(source.resolve()):
                message = f"{output} is in the folder {source}, so it would be read as data."
                raise BadInput("bad_path", message, f"Choose an {flag('--output')} outside that folder.")

    def require_other_folder(self, output: Path) -> None:
        """Refuse an output folder that is the model's or the adapter's own."""
        if any(is_same_file(output, folder) for folder in self.model_folders):
            raise _bad_output(f"{output} holds an input of this command.")

    def require_kept(self, replaced: Iterable[Path]) -> None:
        """Refuse to replace a file that the command reads, even under another name or through a link."""
        existing = [path for path in replaced if path.exists()]
        if not existing:
            return  # This spares a walk through the folders of data.
        for source in self._files():
            for path in existing:
                if is_same_file(path, source):
                    raise _bad_output(f"{path} is an input of this command, so it is not replaced.")

    def _files(self) -> Iterator[Path]:
        for source in self.data:
            if source.is_dir():
                yield from source.rglob("*")
            else:
                yield source
        for folder in self.model_folders:
            candidates = [*folder.glob("*"), *folder.glob(f"{TEMPLATES_FOLDER}/*")]
            yield from filter(_is_model_file, candidates)


def _is_model_file(path: Path) -> bool:
    """Tell the files of a model or an adapter from the predictions and exports that people keep beside them."""
    is_config = path.name.endswith(("_config.json", ".index.json"))
    return is_config or path.name in _LOADED_NAMES or path.suffix in _LOADED_SUFFIXES


def output_file(given: str, inputs: Inputs, hint_if_no_file: str) -> Path:
    """Return the absolute path of a file that a command will write, after checking that it is none of its inputs."""
    output = permitted(given, writing=True).resolve()
    if output.exists() and not output.is_file():
        raise BadInput("bad_path", f"{output} is not a regular file.", hint_if_no_file)
    inputs.require_outside(output)
    inputs.require_kept([output])
    return output


def require_writable(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that cannot be written, or that has files in it although `overwrite` was not given."""
    nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK | os.X_OK):
        raise _bad_output(f"{nearest_existing} is not a folder that can be written.")
    if not overwrite and not is_empty(folder):
        hint = f"Choose another {flag('--output')}, or pass {flag('--overwrite')}."
        raise BadInput("output_exists", f"{folder} is not empty.", hint)


def _bad_output(message: str) -> BadInput:
    return BadInput("bad_path", message, f"Choose another {flag('--output')}.")
