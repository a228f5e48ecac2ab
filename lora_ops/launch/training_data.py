"""Loads a run's training and validation examples, and checks that a resumed run gets the same ones."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.encoder import tokenize
from lora_ops.chat.loader import load_dataset
from lora_ops.chat.prompts import Prompt
from lora_ops.data.examples import Example, count_supervised, count_tokens, fingerprint, row_place
from lora_ops.data.images import Image, ImageSource
from lora_ops.data.rows import Row
from lora_ops.evaluation.function_names import metrics_in
from lora_ops.evaluation.metrics import as_text, metric_warnings
from lora_ops.launch.function_flags import scores_of
from lora_ops.launch.objective import objective_for
from lora_ops.launch.recorded import data_config, tokenizer_for, with_columns_for_scores
from lora_ops.launch.rollout_data import PromptDataset, RolloutPrompts, load_prompts
from lora_ops.launch.scored_prompts import prompts_for_metrics
from lora_ops.launch.settings import DEFAULT_REPLY_TOKENS, TrainSettings
from lora_ops.loading.pretrained import Pretrained
from lora_ops.objectives import samples_replies
from lora_ops.training.older_checkpoints import TOKENS_CHANGED_WARNING, split_by_row
from lora_ops.training.split import split_by_prompt
from lora_ops.training.state import TrainingState, require_unchanged
from mlkit_core.errors import BadInput
from mlkit_core.operation import flag_name
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.units import counted

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TrainingData(NamedTuple):
    dataset: TokenizedDataset
    train: list[Example]
    validation: list[Example]
    prompts: list[Prompt]
    """These are the validation rows' prompts, if generated replies are to be scored."""
    overlap: int
    """This many validation examples have a prompt that is also trained on."""
    rollout_prompts: RolloutPrompts | None = None
    """If the objective samples its own replies, these are its prompts, and the examples hold only their tokens."""
    images: Mapping[int, Image] = {}
    """This has the images of both the training and the validation rows, under their keys."""
    image_sources: Set[ImageSource] = frozenset()

    def reply_limit(self, tokenizer: "PreTrainedTokenizerBase") -> int:
        """Return the token limit for validation replies: twice the longest reference, plus 32.

        Without references, as for valid_json or a function, it is 256. Without any limit, a model that has yet to learn
        to stop would make each validation very slow.
        """
        texts = [each.reasoning + as_text(each) for prompt in self.prompts for each in prompt.references]
        if self.prompts and not texts:
            return DEFAULT_REPLY_TOKENS
        longest = max(map(len, tokenize(tokenizer, texts)), default=0)
        return 2 * longest + 32

    @property
    def scored_prompts(self) -> list[Prompt]:
        """Return all the prompts whose replies a reward or a metric will score."""
        return self.prompts + (self.rollout_prompts.both if self.rollout_prompts else [])

    def counts(self) -> dict[str, Any]:
        """Return the fields of a result that describe the data."""
        return self.dataset.counts() | {"overlapping_rows": self.overlap if self.validation else None}


def load_training_data(
    settings: TrainSettings, pretrained: Pretrained, state: TrainingState, progress: Progress
) -> TrainingData:
    """Load and split the data, and record its fingerprint in the state."""
    assert settings.data is not None
    tokenizer = tokenizer_for(settings, pretrained)
    config = _training_config(settings, pretrained, state, progress)

    def load(located: str | list[str], config: DataConfig) -> TokenizedDataset:
        if samples_replies(settings.objective):
            return load_prompts(located, config, metrics_in(settings.reward), tokenizer, progress)
        return load_dataset(located, config, tokenizer, progress)

    dataset = load(settings.data, config)
    config = replace(config, mixes_thinking=dataset.mixes_thinking)
    if settings.eval_data:
        objective = objective_for(settings.objective, dataset)
        config = replace(config, thinking=dataset.thinking, max_rows=None, objective=objective)
        validation_dataset = load(settings.eval_data, config)
        train = dataset.examples
        validation = validation_dataset.examples
    else:
        validation_dataset = dataset
        train, validation = _split(dataset, settings, state)

    progress.note(_summary(train, validation))
    overlap = _warn_of_overlap(train, validation, progress)
    is_plain = dataset.is_plain and validation_dataset.is_plain
    found = fingerprint(train) + fingerprint(validation)
    rollout_prompts = None
    if isinstance(dataset, PromptDataset) and isinstance(validation_dataset, PromptDataset):
        rollout_prompts = RolloutPrompts(dataset.prompts_of(train), validation_dataset.prompts_of(validation))
        found += rollout_prompts.fingerprint()
    _check_fingerprint(state, found, is_plain, progress)

    prompts = []
    if not validation:
        _warn_of_unused_validation_settings(settings, progress)
    elif settings.eval_metric:
        rows = _rows_of(validation, validation_dataset)
        metrics = metrics_in(settings.eval_metric)
        prompts = prompts_for_metrics(metrics, validation_dataset, rows, config, tokenizer)
        progress.warn_all(metric_warnings(metrics, prompts))
    dataset.rows.clear()  # Their text is no longer needed, and may be large.
    images = dataset.images | validation_dataset.images
    if images and settings.teacher:
        hint = f"Train on rewards, or on the replies that {command('optimize predict')} gets from the teacher."
        raise BadInput("invalid_argument", "A teacher cannot be shown images, and the rows have some.", hint)
    sources = dataset.image_sources | validation_dataset.image_sources
    return TrainingData(dataset, train, validation, prompts, overlap, rollout_prompts, images, sources)


def _training_config(
    settings: TrainSettings, pretrained: Pretrained, state: TrainingState, progress: Progress
) -> DataConfig:
    config = with_columns_for_scores(data_config(settings, pretrained, progress), scores_of(settings))
    config = replace(config, now=state.started)
    if state.earlier_rules.row_reading:
        config = replace(config, earlier_rules=True)
        progress.note("The run began with an earlier mlkit, so its data is read by that version's rules")
    # An adapter that was trained without reasoning may now learn to reason.
    if settings.thinking == "auto" and config.thinking == "off":
        config = replace(config, thinking="auto")
    return config


def _split(
    dataset: TokenizedDataset, settings: TrainSettings, state: TrainingState
) -> tuple[list[Example], list[Example]]:
    """Return the training examples, and the fraction that is split off for validation."""
    if not settings.eval_fraction:
        return dataset.examples, []
    if state.earlier_rules.split_by_row:
        return split_by_row(dataset.examples, dataset.marked_bad, settings.eval_fraction, settings.seed)
    return split_by_prompt(dataset.examples, settings.eval_fraction, settings.seed)


def _summary(train: list[Example], validation: list[Example]) -> str:
    summary = f"{counted(len(train), 'row')}, {count_tokens(train):,} tokens"
    if supervised_tokens := count_supervised(train):  # Prompts alone have none.
        summary += f", {supervised_tokens:,} supervised"
    if validation:
        summary += f"; {counted(len(validation), 'validation row')}"
    return summary


def _warn_of_overlap(train: list[Example], validation: list[Example], progress: Progress) -> int:
    """Warn of validation examples whose prompt is also trained on, and return their number."""
    trained_prompts = {example.prompt_key for example in train}
    overlap = sum(example.prompt_key in trained_prompts for example in validation)
    if overlap:
        progress.warn(
            f"The training and validation data overlap: {overlap:,} of {counted(len(validation), 'validation row')} "
            "have a prompt that is also trained on, so the validation loss is too good."
        )
    return overlap


def _rows_of(examples: list[Example], dataset: TokenizedDataset) -> list[Row]:
    """Return the rows from which the examples came."""
    places = {row_place(example.place) for example in examples}
    return [row for row in dataset.rows if row.place in places]


def _warn_of_unused_validation_settings(settings: TrainSettings, progress: Progress) -> None:
    unused = [flag(flag_name(name)) for name in ("eval_every", "eval_metric", "patience") if getattr(settings, name)]
    if unused:
        progress.warn(
            f"Without {flag('--eval-data')} or {flag('--eval-fraction')} nothing is validated, "
            f"so {' and '.join(unused)} had no effect."
        )


def _check_fingerprint(state: TrainingState, found: str, is_plain: bool, progress: Progress) -> None:
    """Refuse to resume on other data, and record the present data's fingerprint."""
    cannot_compare = state.earlier_rules.fingerprint_of_whole_chats and not is_plain
    if cannot_compare and state.data_fingerprint not in ("", found):
        progress.warn(TOKENS_CHANGED_WARNING)
        state.data_fingerprint = ""
    state.data_fingerprint = require_unchanged("data", state.data_fingerprint, [found])
    state.earlier_rules.fingerprint_of_whole_chats = False
