"""Guarding an output folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from mlkit_core.errors import BadInput
from mlkit_core.files import STAGING
from mlkit_core.locks import named_lock


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    try:
        held = named_lock(f"output {folder}").acquire(timeout=0)
    except Timeout:
        hint = "Wait for it or cancel it, or choose another --output."
        raise BadInput("output_in_use", f"Another mlkit process is writing to {folder}.", hint) from None
    with held:
        yield


def is_empty(folder: Path) -> bool:
    return not folder.exists() or all(path.name == STAGING for path in folder.iterdir())


def require_writable(folder: Path, overwrite: bool, inputs: list[Path]) -> None:
    """Refuse now, rather than after the work, a folder that must not or cannot be written."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput("bad_path", f"{nearest} is not a folder that can be written.", "Choose another --output.")
    if folder in inputs:
        raise BadInput("bad_path", f"{folder} holds an input of this command.", "Choose another --output.")
    if not overwrite and not is_empty(folder):
        raise BadInput("output_exists", f"{folder} is not empty.", "Choose another --output, or pass --overwrite.")
