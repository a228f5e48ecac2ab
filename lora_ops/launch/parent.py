"""Keeps what a run needs of its parent, the adapter that it continues, since the parent may later move or change.

While the run is unfinished, its folder holds a copy of the parent, which is written with the first checkpoint. A
finished DPO adapter keeps the parent's weights as its reference model, and every continued adapter keeps a list of
its ancestors.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from clearml_ops.domain.entities import PARENT_FACT, PARENT_STEP_FACT
from lora_ops.data.sources import as_list
from lora_ops.export.model_card import public_name
from lora_ops.loading.adapter_files import ADAPTER_CONFIG, PICKLED_WEIGHTS, SETTINGS_FILE, TOKENIZER_FILES, Adapter
from lora_ops.loading.adapter_lookup import find_adapter
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, MlkitError
from mlkit_core.progress import Progress
from mlkit_core.store.run_file import PARENT_FOLDER, REFERENCE_FILE, RUN_FILE, recorded_run
from mlkit_core.text import file_digest

_COPIED_PATTERNS = (
    ADAPTER_CONFIG,
    SETTINGS_FILE,
    RUN_FILE,
    "generation_config.json",
    "additional_chat_templates/*.jinja",
    *TOKENIZER_FILES,
)
_SETTINGS_IN_LINEAGE = ("objective", "data")


def copy_parent(parent: Adapter, digest_at_start: str, staging: Path) -> None:
    """Copy the parent into an unfinished run's folder, and raise if it has changed since the run loaded it."""
    files = [path for pattern in _COPIED_PATTERNS for path in parent.folder.glob(pattern)]
    with suppress(FileNotFoundError):  # A file that has gone changes the digest, which is checked below.
        for path in (*files, parent.weights_file):
            target = staging / PARENT_FOLDER / path.relative_to(parent.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(permitted(path), target)
    if parent.digest() != digest_at_start:
        message = f"The adapter in {parent.folder} changed while the run was starting."
        raise BadInput("adapter_changed", message, "Start the run again.")


def kept_parent(output: Path) -> Adapter | None:
    """Return the parent's copy in an unfinished run's folder. A run begun by mlkit 0.2 or earlier has none."""
    folder = output / PARENT_FOLDER
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    return find_adapter(str(folder))


def parent_to_resume_from(output: Path, given_as: str) -> str:
    """Return where a resumed run loads its parent from: the original if it is unchanged, or else the run's copy."""
    kept = kept_parent(output)
    if kept is None:
        return given_as
    with suppress(MlkitError):
        if PurePath(given_as).is_absolute() and find_adapter(given_as).digest() == kept.digest():
            return given_as
    return str(kept.folder)


def warn_if_parent_has_changed(config: Path, parent: Adapter, progress: Progress) -> None:
    """Warn if `config` holds the settings of a finished run whose parent now has other weights.

    That is always so for an adapter that was trained further in its own folder.
    """
    if config.name != SETTINGS_FILE:
        return
    ancestors = recorded_run(config.parent).parents
    if ancestors and ancestors[-1].get("sha256") != file_digest(parent.weights_file):
        progress.warn(
            f"The run of {config} began from other weights than those in {parent.folder}, "
            "so this run does not repeat it."
        )


def write_reference(parent: Adapter, staging: Path) -> None:
    """Save the parent's weights beside a finished DPO adapter, as its reference model.

    They need no config of their own, because continuing an adapter does not change its shape.
    """
    if parent.weights_name == PICKLED_WEIGHTS:
        from safetensors.torch import save_file

        save_file(parent.read_tensors(), staging / REFERENCE_FILE, {"format": "pt"})
    else:
        shutil.copyfile(parent.weights_file, staging / REFERENCE_FILE)


def parent_facts(parent: Adapter | None) -> dict[str, Any]:
    """Return the facts by which the mirror finds the parent in ClearML."""
    if parent is None:
        return {}
    run = recorded_run(parent.folder)
    facts = {PARENT_FACT: parent.clearml_id or run.task_id, PARENT_STEP_FACT: run.checkpoint_step}
    return {name: value for name, value in facts.items() if value is not None}


def lineage_of(parent: Adapter, given_as: str) -> list[dict[str, Any]]:
    """Return the ancestors of an adapter that continues `parent`, the oldest first."""
    run = recorded_run(parent.folder)
    settings = parent.settings
    older_ancestors = run.parents
    if not older_ancestors and settings.get("adapter"):
        # An earlier mlkit recorded only where a continued adapter's parent was.
        older_ancestors = [{"adapter": settings["adapter"]}]

    parent_entry: dict[str, Any] = {
        "adapter": given_as,
        "task_id": run.task_id,
        "sha256": file_digest(parent.weights_file),
        "figures": run.figures,
    }
    if run.checkpoint_step is not None:
        parent_entry["checkpoint_step"] = run.checkpoint_step
    for name in _SETTINGS_IN_LINEAGE:
        if settings.get(name):
            parent_entry[name] = settings[name]
    return [_without_local_paths(ancestor) for ancestor in (*older_ancestors, parent_entry)]


def _without_local_paths(ancestor: Mapping[str, Any]) -> dict[str, Any]:
    """Reduce the paths in an ancestor's entry to file names, because the entry is published with the adapter."""
    public = dict(ancestor)
    public["adapter"] = public_name(ancestor["adapter"])
    if "data" in ancestor:
        public["data"] = [public_name(source) for source in as_list(ancestor["data"])]
    return public
