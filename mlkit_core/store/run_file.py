"""Names mlkit's own files in a run's folder, and reads and writes the one that says which run saved the adapter.

That file arrives in the folder at the same moment as the weights.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

RUN_FILE = "mlkit_run.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CHECKPOINT_FILE = "mlkit_checkpoint.safetensors"
BEST_FILE = "mlkit_best.safetensors"
PARENT_FOLDER = "mlkit_parent"
"""An unfinished run keeps a copy of the adapter that it continues in this subfolder."""
TENSORBOARD_FOLDER = "tensorboard"
"""This subfolder has a folder of event files for each run."""
REFERENCE_FILE = "mlkit_reference.safetensors"
"""If a DPO adapter continued another adapter, this file holds that one's weights."""


class RecordedRun(NamedTuple):
    """The content of mlkit_run.json."""

    task_id: str | None
    figures: Mapping[str, float]
    """These are the run's final metrics. The name is a key of the stored file."""
    parents: Sequence[Mapping[str, Any]] = ()
    """This adapter continues these others, the oldest first."""
    base_fingerprint: str | None = None
    """A base model in a folder has no revision, so this digest of samples of its weight files identifies it."""
    checkpoint_step: int | None = None
    """This is set only if the adapter is one of the run's checkpoints, and not its result."""

    def write(self, folder: Path) -> None:
        """Write mlkit_run.json into the folder."""
        (folder / RUN_FILE).write_text(json.dumps(self._asdict(), indent=2) + "\n", encoding="utf-8")


def recorded_run(folder: Path) -> RecordedRun:
    """Read a folder's mlkit_run.json. The task id is None if the adapter has no such file, or it is damaged."""
    try:
        content = json.loads((folder / RUN_FILE).read_bytes())
        parents = list(map(dict, content.get("parents", ())))
        step = content.get("checkpoint_step")
        return RecordedRun(
            content["task_id"],
            dict(content["figures"]),
            parents,
            content.get("base_fingerprint"),
            None if step is None else int(step),
        )
    except (OSError, ValueError, KeyError, TypeError):
        return RecordedRun(None, {})
