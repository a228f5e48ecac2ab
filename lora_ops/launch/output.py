"""Guarding an output folder."""

import os
from pathlib import Path

from mlkit_core.errors import BadInput
from mlkit_core.files import LOCK, STAGING


def is_empty(folder: Path) -> bool:
    return not folder.exists() or all(path.name in (STAGING, LOCK) for path in folder.iterdir())


def require_writable(folder: Path, overwrite: bool, inputs: list[Path]) -> None:
    """Refuse now, rather than after the work, a folder that must not or cannot be written."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput("bad_path", f"{nearest} is not a folder that can be written.", "Choose another --output.")
    if folder in inputs:
        raise BadInput("bad_path", f"{folder} holds an input of this command.", "Choose another --output.")
    if not overwrite and not is_empty(folder):
        raise BadInput("output_exists", f"{folder} is not empty.", "Choose another --output, or pass --overwrite.")
