"""Notices when the folder of an adapter's base model has been given other weights.

A model on the Hub has a revision for this purpose. A folder has none, so a sample of its weight files is hashed.
"""

import hashlib
import warnings
from pathlib import Path

from lora_ops.loading.adapter_files import Adapter
from mlkit_core.store.run_file import recorded_run

SAMPLES = 256
SAMPLE_BYTES = 256
"""Adapters store the fingerprint, so neither the number of samples nor their size can change."""


def base_fingerprint(model_name: str) -> str | None:
    """Return a digest of evenly spaced samples of a folder's weight files, or None for a model on the Hub."""
    folder = Path(model_name)
    if not folder.is_absolute():
        return None
    digest = hashlib.sha256()
    # An index may give the shards any names. Beside files with the usual names, though, other files are never read.
    weights = list(folder.glob("model*.safetensors")) or list(folder.glob("*.safetensors"))
    for path in filter(Path.is_file, sorted(weights)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(SAMPLES):
                file.seek(size * sample // SAMPLES)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def warn_if_base_has_changed(adapter: Adapter, model_name: str) -> None:
    """Warn if the model is the adapter's own base folder, and its weights are not those that were trained on."""
    recorded_fingerprint = recorded_run(adapter.folder).base_fingerprint
    is_own_base = model_name == adapter.config.get("base_model_name_or_path")
    if recorded_fingerprint and is_own_base and recorded_fingerprint != base_fingerprint(model_name):
        warnings.warn(
            f"The weight files in {model_name} have changed since the adapter was trained on them, "
            "so its results may differ.",
            stacklevel=1,
        )
