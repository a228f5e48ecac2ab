"""Recognises the outputs of mlkit 0.2 and earlier, which recorded no files.

Such a release wrote all the files of an output at one moment, under known names, and ended with a file that is plainly
mlkit's. A file counts as part of that output only if it has one of those names, and has not been touched since then.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlkit_core.outputs.hashes import is_plain_file
from mlkit_core.store.run_file import ADAPTER_WEIGHTS, REFERENCE_FILE, RUN_FILE

CARDS = ("README.md", "MODEL_CARD.md")
ADAPTER_FILES = (
    "adapter_config.json",
    ADAPTER_WEIGHTS,
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "mlkit_settings.yaml",
    RUN_FILE,
    REFERENCE_FILE,
)
_INDEX_FILE = "model.safetensors.index.json"
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    _INDEX_FILE,
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tekken.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_CARD_MARK = b"<!-- Written by mlkit, which replaces this file as long as this line is in it. -->"
_EDITED_BY_PEOPLE = (".md", ".jinja", ".yaml", "config.json", "chat_template.json", "special_tokens_map.json")
_SAME_MOMENT_SECONDS = 0.5


class EarlierOutput(NamedTuple):
    """The files in a folder that seem to be an output of a release that kept no record."""

    present: list[str]
    """These files have the names of such an output. The list is empty if nothing shows that mlkit wrote one here."""
    untouched: list[str]
    """These are the present files that have not been touched since the output was written."""


def earlier_adapter(folder: Path) -> EarlierOutput:
    """Find the files of an adapter that an earlier release wrote to the folder."""
    last_written = _existing(folder, ("mlkit_settings.yaml", RUN_FILE))
    if not last_written or not is_plain_file(folder, ADAPTER_WEIGHTS):
        return EarlierOutput([], [])
    present = _existing(folder, ADAPTER_FILES) + _marked_cards(folder)

    def is_untouched(name: str) -> bool:
        if name == RUN_FILE:  # Deleting a task may add this file long after the adapter.
            return True
        # The settings alone would not do, because editing them moves their time.
        return _is_no_newer(folder, name, last_written) and _arrived_together(folder / name, folder / ADAPTER_WEIGHTS)

    untouched = [name for name in present if is_untouched(name)]
    return EarlierOutput(present, _without_doubtful(folder, untouched))


def earlier_model(folder: Path) -> EarlierOutput:
    """Find the files of a merged model that an earlier release wrote to the folder."""
    cards = _marked_cards(folder)
    if not cards:
        return EarlierOutput([], [])
    present = _existing(folder, (*_MODEL_FILES, *_shard_names(folder))) + cards
    # The card alone would not do, because editing it moves its time.
    last_written = cards + _existing(folder, ["tokenizer_config.json"])
    untouched = [name for name in present if _is_no_newer(folder, name, last_written)]
    return EarlierOutput(present, _without_doubtful(folder, untouched))


def _shard_names(folder: Path) -> list[str]:
    """Return the weight files that the model's index names, or none if the index is missing or damaged."""
    if is_plain_file(folder, _INDEX_FILE):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            weight_map = json.loads((folder / _INDEX_FILE).read_bytes())["weight_map"]
            return sorted({str(name) for name in weight_map.values()})
    return []


def _without_doubtful(folder: Path, names: list[str]) -> list[str]:
    """Leave out the files that people edit, if the folder is a plain copy. Its times do not show an earlier edit.

    A release moved its weights into place after writing them, so they changed later than they were modified.
    In a copy that did not keep the times, both happened at once.
    """
    weights = [(folder / name).stat() for name in names if name.endswith(".safetensors")]
    is_plain_copy = any(each.st_ctime_ns == each.st_mtime_ns for each in weights)
    if not is_plain_copy:
        return names
    return [name for name in names if not name.endswith(_EDITED_BY_PEOPLE)]


def _existing(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if is_plain_file(folder, name)]


def _marked_cards(folder: Path) -> list[str]:
    """Return the names of the model cards that hold the line by which an earlier release marked its own."""
    return [name for name in _existing(folder, CARDS) if _CARD_MARK in (folder / name).read_bytes()]


def _arrived_together(first: Path, second: Path) -> bool:
    """Return whether two files have the same change time, as all that a release moved into a folder have."""
    return abs(first.stat().st_ctime - second.stat().st_ctime) < _SAME_MOMENT_SECONDS


def _is_no_newer(folder: Path, name: str, others: list[str]) -> bool:
    """Return whether a file was last touched no later than each of the others.

    Both of its times are compared, because a file that is moved in from elsewhere keeps its modification time.
    """
    status = (folder / name).stat()
    other_statuses = [(folder / other).stat() for other in others]
    return all(
        status.st_mtime < other.st_mtime + _SAME_MOMENT_SECONDS
        and status.st_ctime < other.st_ctime + _SAME_MOMENT_SECONDS
        for other in other_statuses
    )
