"""Computes the hashes by which a run records which data it was trained on."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from lora_ops.data.folders import data_files
from lora_ops.data.sources import as_list
from mlkit_core.progress import Progress
from mlkit_core.text import file_digest


def files_digest(files: Sequence[str]) -> str:
    """Return the SHA-256 of one file, as sha256sum gives it, or for several files the hash of their hashes."""
    digests = [file_digest(Path(file)) for file in files]
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def data_digest(data: str | Sequence[str] | None) -> str | None:
    """Return the hash of the data's files, or None for data that came through a pipe or from the Hub."""
    files = data_files(as_list(data), lambda warning: None, Progress())
    are_files = all(Path(file).is_absolute() and Path(file).is_file() for file in files)
    return files_digest(files) if are_files else None


def data_facts(data: str | Sequence[str] | None, fingerprint: str) -> dict[str, str | None]:
    """Return the hash of a run's data files and the hash of its tokens, which `fingerprint` begins with."""
    return {"data_sha256": data_digest(data), "tokens_sha256": fingerprint[:64]}
