"""Reads data as prompts to sample replies to, for the objectives that train on the model's own replies."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.loader import read_dataset
from lora_ops.chat.parsing import ReplyParser
from lora_ops.chat.prompts import Prompt, prompts_to_answer
from lora_ops.choices import MetricName
from lora_ops.data.examples import Example, TokenSequence, prompt_key_of
from lora_ops.data.image_tokens import as_id_array
from lora_ops.launch.scored_prompts import scorable_prompts
from mlkit_core.progress import Progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(kw_only=True)
class PromptDataset(TokenizedDataset):
    """A dataset whose examples hold only the tokens of prompts."""

    prompts: list[Prompt]
    """This has the prompt of each example."""

    def prompts_of(self, examples: Sequence[Example]) -> list[Prompt]:
        """Return the prompts from which some of the examples were made."""
        by_example = dict(zip(map(id, self.examples), self.prompts, strict=True))
        return [by_example[id(example)] for example in examples]


class RolloutPrompts(NamedTuple):
    """Holds the prompts of a run that samples its own replies."""

    train: list[Prompt]
    validation: list[Prompt]

    @property
    def both(self) -> list[Prompt]:
        return self.train + self.validation

    def fingerprint(self) -> str:
        """Return a hash of what the rewards see of the rows, besides the prompts' tokens."""
        digest = hashlib.sha256()
        for prompt in self.both:
            digest.update(ascii((prompt.references, sorted(prompt.row.fields.items()))).encode())
        return digest.hexdigest()


def load_prompts(
    located: str | Sequence[str],
    config: DataConfig,
    metrics: Sequence[MetricName],
    tokenizer: "PreTrainedTokenizerBase",
    progress: Progress,
) -> PromptDataset:
    """Return a dataset with a prompt for each row that the metrics can score."""
    dataset = read_dataset(located, config, progress)
    for row in dataset.rows:
        if row.chats and row.chats[0].ends_with_reply and not row.has_reply:
            dataset.notes.remark(row.place, "with an assistant's message at the end, which is left out of the prompt")
    config = replace(config, max_length=dataset.max_length)
    find_prompts = partial(prompts_to_answer, dataset, config, tokenizer)
    prompts = scorable_prompts(metrics, dataset, config, find_prompts)
    dataset.examples = list(map(_as_example, prompts))
    dataset.duplicates = len(dataset.examples) - len({example.prompt_key for example in dataset.examples})
    if any(row.chats for row in dataset.rows):
        dataset.stop_token_ids = set(ReplyParser(tokenizer).stop_ids)
    return PromptDataset(**vars(dataset), prompts=prompts)


def longest_group(prompt: Example, group_size: int, max_tokens: int) -> Example:
    """Return the group that takes the most memory for a prompt: its replies all differ, and reach the token limit."""
    (start,) = prompt.sequences
    supervised = np.arange(len(start) + max_tokens) >= len(start)
    # Only neighbours share tokens, so two different replies in turn cost as much as if all were different.
    replies = [[token_id] * max_tokens for token_id in (0, 1)]
    sequences = [TokenSequence(as_id_array([*start.token_ids, *reply]), supervised) for reply in replies]
    return Example(prompt.place, tuple(islice(cycle(sequences), group_size)), is_group=True)


def _as_example(prompt: Prompt) -> Example:
    token_ids = as_id_array(prompt.token_ids)
    sequence = TokenSequence(token_ids, supervised=np.zeros(len(token_ids), bool))
    return Example(prompt.row.place, (sequence,), prompt_key_of(token_ids.tobytes()))
