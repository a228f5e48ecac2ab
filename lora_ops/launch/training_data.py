"""A run's training and validation rows."""

from dataclasses import replace
from typing import Any, NamedTuple

from lora_ops.data.dataset import Dataset
from lora_ops.data.examples import Example, count_supervised, count_tokens, fingerprint
from lora_ops.data.loader import load_dataset
from lora_ops.launch.job import Job
from lora_ops.launch.recorded import data_config, objective_for, tokenizer_for
from lora_ops.training.split import split_by_prompt, split_by_row
from lora_ops.training.state import TrainingState, require_unchanged
from mlkit_core.progress import Progress
from mlkit_core.units import counted


class TrainingData(NamedTuple):
    dataset: Dataset
    train: list[Example]
    validation: list[Example]
    overlap: int
    """The validation rows whose prompt is also trained on."""

    def counts(self) -> dict[str, Any]:
        return self.dataset.counts() | {"overlapping_rows": self.overlap if self.validation else None}


def load_training_data(job: Job, state: TrainingState, progress: Progress) -> TrainingData:
    settings, tokenizer = job.settings, tokenizer_for(job.settings, job.pretrained)
    assert settings.data is not None
    config = replace(data_config(settings, job.pretrained, progress), now=state.started)
    if settings.thinking == "auto" and config.thinking == "off":  # an adapter that never reasoned may now learn to
        config = replace(config, thinking="auto")
    dataset = load_dataset(settings.data, config, tokenizer, progress)
    train, validation, is_plain = dataset.examples, list[Example](), dataset.is_plain
    if settings.eval_fraction and state.splits_by_prompt:
        train, validation = split_by_prompt(train, settings.eval_fraction, settings.seed)
    elif settings.eval_fraction:
        train, validation = split_by_row(train, dataset.marked_bad, settings.eval_fraction, settings.seed)
    elif settings.eval_data:
        config = replace(
            config, thinking=dataset.thinking, max_rows=None, objective=objective_for(settings.objective, dataset)
        )
        other = load_dataset(settings.eval_data, config, tokenizer, progress)
        validation, is_plain = other.examples, is_plain and other.is_plain

    summary = f"{counted(len(train), 'row')}, {count_tokens(train):,} tokens, {count_supervised(train):,} supervised"
    progress.note(f"{summary}; {counted(len(validation), 'validation row')}" if validation else summary)
    trained_prompts = {row.prompt_key for row in train}
    if overlap := sum(row.prompt_key in trained_prompts for row in validation):
        progress.warn(
            f"The training and validation data overlap: {overlap:,} of {counted(len(validation), 'validation row')} "
            "have a prompt that is also trained on, so the validation loss is too good."
        )
    _check_fingerprint(state, fingerprint(train) + fingerprint(validation), is_plain, progress)
    return TrainingData(dataset, train, validation, overlap)


def _check_fingerprint(state: TrainingState, found: str, is_plain: bool, progress: Progress) -> None:
    """Plain rows are tokenized as they always were. Of others, an earlier release's fingerprint cannot tell."""
    if state.data_fingerprint not in ("", found) and not state.continues_prompts and not is_plain:
        progress.warn(
            "The run began with an earlier mlkit, and its rows now tokenize differently: each reply follows the prompt "
            "that inference sends. It goes on with the new tokens, and cannot check that the data is unchanged."
        )
        state.data_fingerprint = ""
    state.data_fingerprint = require_unchanged("data", state.data_fingerprint, [found])
    state.continues_prompts = True
