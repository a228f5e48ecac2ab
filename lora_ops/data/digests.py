"""Hashes of a run's data."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from lora_ops.data.folders import data_files
from lora_ops.data.sources import as_list
from mlkit_core.progress import Progress
from mlkit_core.text import file_digest


def files_digest(files: Sequence[str]) -> str:
    """Of one file, what sha256sum gives. Of several, the hash of their hashes."""
    digests = [file_digest(Path(file)) for file in files]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def data_facts(data: str | Sequence[str] | None, fingerprint: str) -> dict[str, str | None]:
    """Data that came through a pipe or from the Hub has only its tokens' hash."""
    files = data_files(as_list(data), lambda warning: None, Progress())
    are_files = all(Path(file).is_absolute() and Path(file).is_file() for file in files)
    return {"data_sha256": files_digest(files) if are_files else None, "tokens_sha256": fingerprint[:64]}
