"""Writes a run's adapter with the files that go with it: at each checkpoint, and when the run ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from peft import PeftModel

from lora_ops.export.model_card import write_model_card
from lora_ops.export.processor_files import write_processor_files
from lora_ops.launch.job import Job
from lora_ops.launch.parent import kept_parent, lineage_of, write_reference
from lora_ops.launch.settings import TrainSettings
from lora_ops.launch.settings_files import write_settings
from lora_ops.loading.base_fingerprint import base_fingerprint
from lora_ops.training.state import TrainingState
from mlkit_core.files import is_empty, sole_writer
from mlkit_core.outputs.checkpoint_adapters import (
    CheckpointAdapter,
    checkpoint_adapters,
    folder_for_step,
    remove_checkpoint_adapter,
    user_of,
)
from mlkit_core.outputs.kinds import ADAPTER, PARENT_COPY
from mlkit_core.outputs.publishing import publishing
from mlkit_core.store.run_file import BEST_FILE, CHECKPOINT_FILE, RecordedRun, recorded_run


@dataclass(frozen=True, kw_only=True)
class AdapterWriter:
    """Saves the weights that the model has at the moment. The run must have saved its first checkpoint by then."""

    job: Job
    settings: TrainSettings
    state: TrainingState
    module: PeftModel
    has_images: bool
    needs_reference: bool
    warn: Callable[[str], None]
    _warned_of: set[Path] = field(default_factory=set)

    def save_checkpoint(self) -> None:
        """Write the adapter into checkpoint-STEP/, and remove the older ones beyond those that the run keeps.

        An unfinished run always keeps its latest, so that it can be used if it is stopped.
        """
        step = self.state.step
        if step == 0:
            return
        folder = folder_for_step(self.job.output, step)
        if user := self._user_of_other_runs_checkpoint(folder):
            self._warned_of.add(folder)
            self.warn(f"{folder} stays as it is, because {user} uses it. This run's adapter of that step is not kept.")
        elif not self._try_to_write_checkpoint(folder):
            self.warn(f"{folder} was not written by mlkit, so it stays, and the adapter of that step is not kept.")
        self._remove_older_checkpoints(kept=max(1, self.settings.keep_checkpoints))

    def publish(self, figures: Mapping[str, float]) -> None:
        """Write the run's final adapter and remove what it would resume from, all in one atomic step."""
        output = self.job.output
        with publishing(output, ADAPTER, self.warn, [PARENT_COPY], [CHECKPOINT_FILE, BEST_FILE]) as staging:
            self._write(staging, figures, checkpoint_step=None)
        self._remove_older_checkpoints(kept=self.settings.keep_checkpoints)

    def kept_checkpoints(self) -> list[Path]:
        """Return the folders of the checkpoints that stay when the run has ended, the earliest first."""
        adapters = checkpoint_adapters(self.job.output)
        return [adapter.folder for adapter in self._own_latest(adapters, self.settings.keep_checkpoints)]

    def _own_latest(self, adapters: list[CheckpointAdapter], count: int) -> list[CheckpointAdapter]:
        """Return the last `count` of the adapters that are this run's, in their order."""
        own = [adapter for adapter in adapters if adapter.task_id in self._own_ids]
        return own[-count:] if count else []

    @property
    def _own_ids(self) -> tuple[str | None, ...]:
        """Return the ids in this run's checkpoints. A run that began as a copy of another also has that one's."""
        return self.state.task_id, self.state.copied_from

    def _user_of_other_runs_checkpoint(self, folder: Path) -> str | None:
        """Describe what still needs the checkpoint that an overwritten run has left in this folder, if anything."""
        for adapter in checkpoint_adapters(self.job.output):
            if adapter.folder == folder and adapter.task_id not in self._own_ids:
                return user_of(adapter)
        return None

    def _try_to_write_checkpoint(self, folder: Path) -> bool:
        """Write the checkpoint's adapter, and return True, unless something else has the folder's name."""
        if folder.is_symlink() or folder.is_file():
            return False
        last = self.state.last_validated
        figures: dict[str, float] = {"step": self.state.step}
        if last and last.step == self.state.step:
            figures |= {"eval_loss" if name == "loss" else name: value for name, value in last.metrics.items()}
        with sole_writer(folder):
            if not is_empty(folder) and recorded_run(folder).checkpoint_step is None:
                return False
            with publishing(folder, ADAPTER, self.warn) as staging:
                self._write(staging, figures, self.state.step)
        return True

    def _remove_older_checkpoints(self, kept: int) -> None:
        """Remove all but this run's latest. Those of a run that it overwrites go too, so that the two never mix."""
        adapters = checkpoint_adapters(self.job.output)
        latest = self._own_latest(adapters, kept)
        for adapter in adapters:
            if adapter in latest:
                continue
            user = user_of(adapter)
            if user is None:
                remove_checkpoint_adapter(adapter, self.warn)
            elif adapter.folder not in self._warned_of:
                self._warned_of.add(adapter.folder)
                self.warn(f"{adapter.folder} is not deleted, because {user} uses it.")

    def _write(self, staging: Path, figures: Mapping[str, float], checkpoint_step: int | None) -> None:
        job = self.job
        pretrained = job.pretrained
        # The run's own copy of its parent is preferred, since the original may have changed.
        parent = (kept_parent(job.output) or pretrained.adapter) if pretrained.adapter else None
        parents = lineage_of(parent, str(self.settings.adapter or parent.folder)) if parent else []
        run = RecordedRun(job.task_id, figures, parents, base_fingerprint(pretrained.name), checkpoint_step)

        self.module.save_pretrained(staging, save_embedding_layers=bool(parent and parent.embedding_rows))
        (staging / "README.md").unlink(missing_ok=True)  # PEFT writes a blank model card.
        self.module.generation_config.to_json_file(staging / "generation_config.json")
        pretrained.tokenizer.save_pretrained(staging)
        if self.has_images:
            write_processor_files(pretrained, self.settings.image_size, staging)
        write_settings(self.settings, staging)
        run.write(staging)
        write_model_card(staging, job.output.name, pretrained, self.state.settings, run, merged=False)
        if parent and self.needs_reference:
            write_reference(parent, staging)
