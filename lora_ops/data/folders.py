"""Expands the folders and ClearML Datasets among a run's sources into the data files that they hold."""

import re
from collections.abc import Iterable
from pathlib import Path

from lora_ops.data.clearml_datasets import is_dataset, local_copy
from lora_ops.data.images import IMAGE_SUFFIX
from lora_ops.data.records import Warn, list_names
from lora_ops.data.sources import DATA_SUFFIX, display_name
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress

_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)\b", re.IGNORECASE)
_HELD_OUT_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HIDDEN_PREFIXES = (".", "~$")
"""Excel's lock files begin with the second."""


def data_files(sources: Iterable[str], warn: Warn, progress: Progress) -> list[str]:
    """Return the sources, with each folder or ClearML Dataset replaced by the data files below it, sorted by name."""
    local_sources = [str(local_copy(source, progress)) if is_dataset(source) else source for source in sources]
    files = []
    for source in local_sources:
        if Path(source).is_dir():
            files += _files_in_folder(Path(source), warn)
        else:
            files.append(source)
    return files


def folders_with_images(sources: Iterable[str]) -> list[str]:
    """Return the sources that are folders, and hold an image file."""
    folders = [source for source in sources if Path(source).is_dir()]
    return [folder for folder in folders if any(IMAGE_SUFFIX.search(path.name) for path in Path(folder).rglob("*"))]


def _files_in_folder(folder: Path, warn: Warn) -> list[str]:
    folder_name = display_name(str(folder))
    all_paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = [path for path in all_paths if not _is_hidden(path)]
    files = [path for path in visible if _is_data_file(path)]
    if not files:
        message = f"The folder {folder_name} has no data files. Found: {list_names(map(str, visible))}."
        raise BadInput("bad_path", message, "Give JSONL, JSON, CSV, TSV, Parquet, Excel or text files.")
    if others := [str(path) for path in visible if not (_is_data_file(path) or IMAGE_SUFFIX.search(path.name))]:
        warn(f"{folder_name}: these are not data files, and were left out: {list_names(others)}.")
    return [str(folder / path) for path in _without_held_out_splits(files, folder_name, warn)]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(_HIDDEN_PREFIXES) for part in path.parts)


def _is_data_file(path: Path) -> bool:
    return bool(DATA_SUFFIX.search(path.name)) and not _DOCUMENTATION.match(path.name)


def _without_held_out_splits(files: list[Path], folder_name: str, warn: Warn) -> list[Path]:
    """Leave out the test and validation splits, but only if a training split lies beside them."""
    held_out = [path for path in files if _HELD_OUT_SPLIT.search(str(path).lower())]
    others = [path for path in files if path not in held_out]
    has_training_split = any(_TRAINING_SPLIT.search(str(path).lower()) for path in others)
    if not held_out or not has_training_split:
        return files
    names = list_names(map(str, held_out))
    warn(f"{folder_name}: only its training split was read, without {names}. Name such a file to use it.")
    return others
