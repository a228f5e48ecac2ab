"""Defines the settings for reading and tokenizing data, and the dataset that results."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from lora_ops.chat.images import FindLayouts
from lora_ops.choices import ObjectiveChoice, Thinking
from lora_ops.data.examples import Example, sequences_of
from lora_ops.data.images import Image, ImageSource
from lora_ops.data.notes import Notes
from lora_ops.data.rows import KeptColumns, Row
from lora_ops.objectives.interface import DataKind

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The settings for reading and tokenizing data. A field without a docstring is the flag of the same name."""

    prompt_column: str | None = None
    response_column: str | None = None
    trained_columns: tuple[str | None, str | None] = (None, None)
    """The adapter was trained on these prompt and reply columns.

    They are used if none are named and the data has them.
    """
    encoding: str | None = None
    skip_invalid: bool = False
    max_length: int | None = None
    max_positions: int | None = None
    """The model itself takes no more tokens than this."""
    split_text: bool = False
    max_rows: int | None = None
    seed: int = 0
    system: str | None = None
    thinking: Thinking = "auto"
    image_size: int | None = None
    image_layouts: FindLayouts | None = None
    """This asks the model how it spells images. An endpoint has None."""
    objective: ObjectiveChoice = "auto"
    prompts_suffice: bool = False
    """Whether rows without a reply are read too."""
    needs_answers: bool = False
    """Whether replies will be compared with the data's. A lone prompt's `answer` column is then read as its reply."""
    kept_columns: KeptColumns = "none"
    now: datetime | None = None
    """Chat templates that print the date are given this time."""
    mixes_thinking: bool = False
    """Whether the training data had rows with reasoning and rows without. The latter then get thinking off here too."""
    earlier_rules: bool = False
    """Whether to read the data by the rules of the earlier mlkit with which a resumed run began."""


@dataclass(kw_only=True)
class TokenizedDataset:
    """The rows of some data files, their examples once they are tokenized, and what was learned on the way."""

    max_length: int
    notes: Notes
    container: str = ""
    """The type of the files, such as jsonl or csv."""
    format: str = ""
    """The layout of the rows, such as messages or preference."""
    thinking: Thinking = "auto"
    """The thinking mode that the chats were rendered in. It stays auto if there are no chats."""
    mixes_thinking: bool = False
    """Whether thinking is on, and some rows have no reasoning while others do."""
    has_pairs: bool = False
    rows: list[Row] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    stop_token_ids: set[int] = field(default_factory=set)
    images: dict[int, Image] = field(default_factory=dict)
    """This has the rows' distinct images, under their keys."""
    image_sources: set[ImageSource] = field(default_factory=set)
    duplicates: int = 0
    is_plain: bool = True
    """Whether the rows hold only text that the template renders as it comes.

    Every release tokenizes such rows alike.
    """
    marked_bad: list[int] = field(default_factory=list)
    """For each row left out because a label marks its replies as bad, this holds the number of examples before it."""

    @property
    def data_kind(self) -> DataKind:
        return "pairs" if self.has_pairs else "replies"

    def supervised_special_ids(self, tokenizer: "PreTrainedTokenizerBase") -> set[int]:
        """Return the ids of the special tokens that the model is trained to write."""
        supervised = [sequence.token_ids[sequence.supervised] for sequence in sequences_of(self.examples)]
        occurrences = np.bincount(np.concatenate(supervised))
        supervised_ids = set(np.flatnonzero(occurrences).tolist())
        return supervised_ids & set(tokenizer.added_tokens_decoder)

    def counts(self) -> dict[str, Any]:
        """Return the fields of a result's `DataCounts`."""
        counts = self.notes.counts
        return {
            "skipped_rows": counts["invalid"] + counts["nothing_to_learn"],
            "truncated_rows": counts["truncated"],
            "duplicate_rows": self.duplicates,
            "thinking": None if self.thinking == "auto" else self.thinking,
            "warnings": self.notes.warnings,
        }
