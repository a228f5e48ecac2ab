"""Writes and reads a run's files: its checkpoint, and its best weights so far."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_ops.architectures.spec import ModelSpec
from lora_ops.loading.adapter_files import renamed
from lora_ops.training.batches import BatchSource
from lora_ops.training.optimizer import Optimizer
from lora_ops.training.state import TrainingState, ValidationResult, damaged, read_metadata
from mlkit_core.errors import BadInput, first_line
from mlkit_core.files import staged
from mlkit_core.outputs.kinds import PARENT_COPY
from mlkit_core.outputs.publishing import publishing
from mlkit_core.store.run_file import BEST_FILE, CHECKPOINT_FILE


class _BestWeights(NamedTuple):
    tensors: dict[str, Tensor]
    validation: ValidationResult


class Checkpoints:
    """Saves and restores the state, the optimizer and the batch source of one run, in the run's output folder."""

    def __init__(
        self,
        folder: Path,
        state: TrainingState,
        optimizer: Optimizer,
        source: BatchSource,
        spec: ModelSpec,
        warn: Callable[[str], None],
        write_with_first: Callable[[Path], None] | None = None,
    ) -> None:
        """`write_with_first` writes the files that arrive with the first checkpoint and never change."""
        self.folder = folder
        self._is_saved = False
        """Whether the checkpoint in the folder is this run's."""
        self._state = state
        self._optimizer = optimizer
        self._source = source
        self._spec = spec
        self._warn = warn
        self._write_with_first = write_with_first

    def save(self) -> None:
        self._state.loss_scaler = self._optimizer.scaler.state_dict()
        tensors = self._optimizer.weights() | self._optimizer.moments() | self._source.state_dict()
        is_first = not self._is_saved
        # The first checkpoint also removes the copy that an abandoned run in this folder kept of its own parent.
        writing = publishing(self.folder, PARENT_COPY, self._warn) if is_first else staged(self.folder)
        with writing as staging:
            _write(staging / CHECKPOINT_FILE, tensors, self._state.as_metadata())
            if is_first and self._write_with_first:
                self._write_with_first(staging)
        self._is_saved = True

    def restore(self) -> None:
        """Load the checkpoint's tensors. Its state has been read already, when the run was claimed."""
        tensors, _ = self._read(CHECKPOINT_FILE)
        self._is_saved = True
        self._source.load_state_dict(tensors)
        self._optimizer.restore(tensors)
        self._optimizer.scaler.load_state_dict(self._state.loss_scaler)
        # The best weights may be newer than the checkpoint. They stand, since the resumed run would reach them again.
        best = self._read_best(if_lost="The best of the later steps is saved instead")
        is_comparable = best is not None and best.validation.functions_version == self._state.functions_version
        self._state.best = best.validation if best and is_comparable else None

    def keep_as_best(self, validation: ValidationResult) -> None:
        """Save the present weights as the best so far."""
        metadata = {"task_id": self._state.best_owner} | validation.as_metadata()
        with staged(self.folder) as staging:
            _write(staging / BEST_FILE, self._optimizer.weights(), metadata)
        self._state.best = validation

    def take_best(self) -> ValidationResult | None:
        """Put the best weights into the model, if there are any.

        Return the validation of the weights that it then has, or None if those were never validated.
        """
        if self._state.best and (best := self._read_best(if_lost="The last step's weights are saved instead")):
            self._optimizer.restore(best.tensors)
            return self._state.best
        last = self._state.last_validated
        return last if last and last.step == self._state.step else None

    def _read_best(self, if_lost: str) -> _BestWeights | None:
        """Return this run's best weights. If it had some that are now lost, warn, and say what follows from that."""
        problem = f"{self.folder / BEST_FILE} is from another run."
        is_damaged = False
        try:
            tensors, metadata = self._read(BEST_FILE)
            if metadata.get("task_id") == self._state.best_owner:
                return _BestWeights(tensors, ValidationResult.from_metadata(metadata))
        except BadInput as error:
            problem = error.message
            is_damaged = (self.folder / BEST_FILE).exists()
        if self._state.best:
            self._warn(f"{problem} It held the best weights, of step {self._state.best.step:,}. {if_lost}.")
        elif is_damaged:  # A killed run may have found its first best weights after its last checkpoint.
            self._warn(f"{problem} The best weights in it are not used.")
        return None

    def _read(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the tensors and the metadata of a file in the folder, after checking them against its checksum."""
        path = self.folder / name
        try:
            tensors = load_file(path)
            metadata = read_metadata(path)
        except (SafetensorError, FileNotFoundError) as error:
            raise damaged(path, first_line(error) if path.exists() else "it is gone") from error
        checksum = metadata.pop("sha256", None)
        if checksum and checksum != _checksum(tensors, metadata):
            raise damaged(path, "its content does not match its checksum")
        return {renamed(key, self._spec): tensor for key, tensor in tensors.items()}, metadata


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    on_host = {key: tensor.cpu() for key, tensor in tensors.items()}
    save_file(on_host, path, metadata | {"sha256": _checksum(on_host, metadata)})


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
