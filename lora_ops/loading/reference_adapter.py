"""Finds the model that DPO trained an adapter away from, so that `eval` measures the same rewards as the run did."""

from dataclasses import replace
from pathlib import Path

from lora_ops.loading.adapter_files import Adapter
from lora_ops.loading.adapter_lookup import find_adapter
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.errors import NotFound
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.run_file import REFERENCE_FILE, recorded_run


def reference_of(pretrained: Pretrained, was_trained_against_reference: bool, progress: Progress) -> Pretrained:
    """Return the base model with the adapter that this one continued, or else the base model alone."""
    adapter = pretrained.adapter
    if adapter is None:
        progress.warn(
            "Without an adapter the model is its own reference, so the rewards are zero. "
            f"Try {flag('--objective', 'simpo')}."
        )
        return replace(pretrained, adapter=None)
    if (adapter.folder / REFERENCE_FILE).is_file():
        return replace(pretrained, adapter=replace(adapter, weights_name=REFERENCE_FILE))
    parent = pretrained.recorded.get("adapter")
    if parent and was_trained_against_reference:
        return replace(pretrained, adapter=_reference_in_another_folder(adapter, parent, progress))
    return replace(pretrained, adapter=None)


def _reference_in_another_folder(adapter: Adapter, parent: str, progress: Progress) -> Adapter:
    """Return the reference of a DPO adapter from mlkit 0.2, which recorded only where that was."""
    hint = f"Restore it, or use {flag('--objective', 'simpo')}, which needs no reference."
    # A run that recorded its parents is from a later mlkit, which did write the file.
    if recorded_run(adapter.folder).parents:
        raise NotFound("adapter_not_found", f"The adapter's reference, {REFERENCE_FILE}, is missing.", hint)
    folder = Path(parent)
    is_gone = not folder.is_dir() or folder == adapter.folder
    if folder.is_absolute() and is_gone:
        message = f"The adapter's reference is the adapter that was in {parent}, which is no longer there."
        raise NotFound("adapter_not_found", message, hint)
    reference = find_adapter(parent)
    is_newer = reference.weights_file.stat().st_mtime > adapter.weights_file.stat().st_mtime
    if is_newer and not reference.clearml_id:
        progress.warn(
            f"The adapter's reference is in {parent}, which was written after the adapter. If it has been trained "
            "again, the loss and rewards are not those of the run."
        )
    return reference
