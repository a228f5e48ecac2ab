"""The files of a run: its checkpoint, its best weights so far, and at the end the adapter."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_ops.architectures.spec import ModelSpec
from lora_ops.loading.adapter_files import TOKENIZER_FILES, renamed
from lora_ops.training.optimizer import Optimizer
from lora_ops.training.state import BEST_FILE, CHECKPOINT_FILE, TrainingState, read_metadata
from mlkit_core.files import staged

REFERENCE = "reference/log_probs"


@dataclass(frozen=True)
class Best:
    step: int
    loss: float
    metrics: dict[str, float]
    """The objective's other validation figures."""


class Checkpoints:
    def __init__(self, folder: Path, task_id: str, optimizer: Optimizer, spec: ModelSpec) -> None:
        self.folder = folder
        self._spec = spec
        self._task_id = task_id
        self._optimizer = optimizer
        self.best: Best | None = None
        self.reference: Tensor | None = None
        """For DPO, the reference log-probabilities of the pairs that the run uses."""

    def save(self, state: TrainingState) -> None:
        state.loss_scaler = self._optimizer.scaler.state_dict()
        with staged(self.folder) as staging:
            tensors = self._optimizer.weights() | self._optimizer.moments()
            tensors |= {} if self.reference is None else {REFERENCE: self.reference}
            save_file(tensors, staging / CHECKPOINT_FILE, state.as_metadata())

    def restore(self, state: TrainingState) -> None:
        self._load(CHECKPOINT_FILE)
        self._optimizer.scaler.load_state_dict(state.loss_scaler)
        # The best weights may be newer than the checkpoint. They stand: the resumed run would reach them again.
        metadata = read_metadata(self.folder / BEST_FILE) if (self.folder / BEST_FILE).exists() else {}
        if metadata.get("task_id") == self._task_id:
            self.best = Best(int(metadata["step"]), float(metadata["loss"]), json.loads(metadata.get("metrics", "{}")))

    def keep_if_best(self, step: int, figures: dict[str, float]) -> None:
        loss, metrics = figures["loss"], {name: value for name, value in figures.items() if name != "loss"}
        if self.best is None or loss < self.best.loss:
            with staged(self.folder) as staging:
                metadata = {
                    "task_id": self._task_id,
                    "step": str(step),
                    "loss": repr(loss),
                    "metrics": json.dumps(metrics),
                }
                save_file(self._optimizer.weights(), staging / BEST_FILE, metadata)
            self.best = Best(step, loss, metrics)

    def publish(self, model: Any, write_companions: Callable[[Path], None], with_embeddings: bool) -> None:
        """Write the adapter, from the best weights if there are any, and only then drop the checkpoint."""
        if self.best:
            self._load(BEST_FILE)
        with staged(self.folder, superseded=(*TOKENIZER_FILES, CHECKPOINT_FILE, BEST_FILE)) as staging:
            model.save_pretrained(staging, save_embedding_layers=with_embeddings)
            (staging / "README.md").unlink(missing_ok=True)  # PEFT's blank model card would replace the user's
            model.generation_config.to_json_file(staging / "generation_config.json")
            write_companions(staging)

    def _load(self, name: str) -> None:
        tensors = load_file(self.folder / name)
        if REFERENCE in tensors:
            self.reference = tensors.pop(REFERENCE).clone()
        self._optimizer.restore({renamed(key, self._spec): each for key, each in tensors.items()})


def stop_also_on(generation_config: Any, token_ids: set[int]) -> None:
    """Make generation stop on the tokens that the replies were taught to end with."""
    known = generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if new := sorted(token_ids - set(known)):
        generation_config.eos_token_id = known + new
        generation_config._from_model_config = False
