"""Defines what a checkpoint holds besides tensors, and reads that without importing torch."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from lora_ops.training.older_checkpoints import EarlierRules, upgrade_state, validation_of_best_weights
from mlkit_core.errors import BadInput, Misconfigured, first_line
from mlkit_core.outputs.checkpoint_adapters import writer_of
from mlkit_core.spelling import flag
from mlkit_core.store.run_file import BEST_FILE, CHECKPOINT_FILE

CHECKPOINT_FORMAT = 2
FORMAT_KEY = "mlkit_format"


class RolloutSample(BaseModel):
    """A reply that the model sampled, as a result shows it."""

    row: str
    prompt: str
    reference: str | None
    reply: str
    reward: float | None


class ValidationResult(BaseModel):
    """What one validation measured."""

    step: int
    metrics: dict[str, float]
    cut_replies: int = 0
    """This many generated replies reached the token limit."""
    replies: list[str] = []
    """These are the replies to the first few prompts."""
    rollouts: list[RolloutSample] = []
    functions_version: str = ""
    """Two validations can be compared only if they have the same version of the user's functions."""

    def as_metadata(self) -> dict[str, str]:
        """Return the metadata for the file of the weights that were validated."""
        return {FORMAT_KEY: str(CHECKPOINT_FORMAT), "validation": self.model_dump_json()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ValidationResult":
        if FORMAT_KEY not in metadata:
            return cls.model_validate(validation_of_best_weights(metadata))
        return cls.model_validate_json(metadata["validation"])


class TrainingState(BaseModel):
    """Where a run stands. No random generator is saved, since the order and the dropout masks follow from the seed."""

    task_id: str
    settings: dict[str, Any]
    started: datetime
    """Chat templates that print the date are given this time, so that a resumed run gets the same tokens."""
    data_fingerprint: str = ""
    model_fingerprint: str = ""
    teacher_fingerprint: str = ""
    teacher_revision: str | None = None
    function_files: dict[str, str] = {}
    """This has the SHA-256 of each file that a reward or a metric came from."""
    micro_batch_tokens: int = 0
    """This is saved because the split into micro-batches decides the order of additions, and so the last bits."""
    step: int = 0
    """This many steps have been taken."""
    tokens: int = 0
    seconds: float = 0.0
    first_loss: float | None = None
    last_loss: float | None = None
    last_metrics: dict[str, float] = {}
    """These are the batch source's metrics of the latest step, such as the reward."""
    last_rollouts: list[RolloutSample] = []
    peak_bytes: int = 0
    fewest_kept_layers: int | None = None
    offloaded: bool = False
    loss_scaler: dict[str, float | int] = {}
    first_validated: ValidationResult | None = None
    """This is the validation before the first step. A run that an earlier release began may lack it."""
    last_validated: ValidationResult | None = None
    best: ValidationResult | None = None
    copied_from: str | None = None
    """If this run began with a copy of another run's checkpoint, this is that run's id."""
    earlier_rules: EarlierRules = EarlierRules()

    @property
    def functions_version(self) -> str:
        """Return a text that changes when the content of any of those files does."""
        return " ".join(sorted(self.function_files.values()))

    @property
    def best_owner(self) -> str:
        """Return the id in the run's best weights. A run that began as a copy of another goes on using that one's."""
        return self.copied_from or self.task_id

    @property
    def furthest_step(self) -> int:
        """Return the last step whose weights exist. A killed run's best ones may be newer than its checkpoint."""
        return max(self.step, self.best.step) if self.best else self.step

    @classmethod
    def new(cls, task_id: str) -> "TrainingState":
        return cls(task_id=task_id, settings={}, started=datetime.now())

    def as_metadata(self) -> dict[str, str]:
        return {FORMAT_KEY: str(CHECKPOINT_FORMAT), "state": self.model_dump_json()}


def read_state(folder: Path) -> TrainingState | None:
    """Return the state of the checkpoint in a folder, or None if it has no checkpoint."""
    path = folder / CHECKPOINT_FILE
    if not path.is_file():
        return None
    try:
        metadata = read_metadata(path)
        version = int(metadata[FORMAT_KEY])
        if version > CHECKPOINT_FORMAT:
            raise Misconfigured("checkpoint_too_new", f"{path} is from a newer mlkit.", "Upgrade mlkit to resume it.")
        state = json.loads(metadata["state"])
        return TrainingState.model_validate(upgrade_state(state) if version == 1 else state)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise damaged(path, first_line(error)) from error


def has_trained_weights(state: TrainingState, folder: Path) -> bool:
    """Return whether a run has weights to save. If it was killed, its best ones may be newer than its checkpoint."""
    return state.step > 0 or writer_of(folder / BEST_FILE) == state.best_owner


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, framework="numpy") as file:
        return dict(file.metadata() or {})


def require_unchanged(what: str, recorded: str, fingerprints: Sequence[str]) -> str:
    """Refuse to resume if the recorded fingerprint of the data or model is none of its present ones.

    Return the first.
    """
    if recorded and recorded not in fingerprints:
        hint = f"Resume with the {what} that the run began with, unchanged. {how_to_start_again()}"
        raise BadInput(f"{what}_changed", f"The {what} is not the same as when the run began.", hint)
    return fingerprints[0]


def how_to_start_again() -> str:
    """Return the sentence that ends the hint of any run that cannot resume."""
    return f"Or start again: repeat the run's first command, with {flag('--overwrite', True)}."


def damaged(path: Path, reason: str) -> BadInput:
    hint = f"Restore it. {how_to_start_again()}"
    return BadInput("bad_checkpoint", f"{path} is damaged: {reason}.", hint)
