"""Defines an example: a row of the data after tokenization, as the model and the loss see it.

NumPy is not imported here, so that `plan` can read an objective's traits without waiting for it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from lora_ops.data.image_tokens import TokenIds

REFERENCE_LOG_PROB_SUM = "reference_log_prob_sum"
"""This loss input has one value: the sum of the log-probabilities that the model gave before training."""

SAMPLER_LOG_PROBS = "sampler_log_probs"
"""This loss input has the log-probability that the generator gave each token when it drew it."""
ADVANTAGES = "advantages"
REFERENCE_LOG_PROBS = "reference_log_probs"
TEACHER_LOG_PROBS = "teacher_log_probs"

_NO_LOSS_INPUTS: Mapping[str, NDArray[np.float32]] = {}
"""All sequences without loss inputs use this one mapping, since a dataset may have millions of them."""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """One run of tokens that the model reads from its start, with its loss mask."""

    token_ids: TokenIds
    """The tokens of an image have negative ids, which `image_tokens.py` explains."""
    supervised: NDArray[np.bool_]
    """The mask is true for the tokens that the model must predict. It is never true for the first token."""
    loss_inputs: Mapping[str, NDArray[np.float32]] = field(default_factory=lambda: _NO_LOSS_INPUTS)
    """Named arrays that the objective needs. Each has a value for every supervised token, or only their sum."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def supervised_tokens(self) -> int:
        return int(self.supervised.sum())

    def truncated(self, length: int) -> TokenSequence:
        """Return the first `length` tokens, or fewer if that would cut an image. They are copied, to free the rest."""
        assert not self.loss_inputs, "A sequence is truncated before it gets its loss inputs."
        if len(self) <= length:
            return self
        if (self.token_ids[:length] < 0).any():
            # Images are only in prompts, so none is cut if the sequence ends with its last supervised token.
            length = int(self.supervised[:length].nonzero()[0].max(initial=0)) + 1
        return TokenSequence(self.token_ids[:length].copy(), self.supervised[:length].copy())


@dataclass(frozen=True, slots=True)
class Example:
    """A tokenized row. Its length is the number of tokens in all its sequences."""

    place: str
    """Where the row is in the data, such as "line 3"."""
    sequences: tuple[TokenSequence, ...]
    """A chat has several if its template rewrites earlier turns, so that a later prompt does not continue them."""
    prompt_key: str = ""
    """Examples with the same prompt have the same key."""
    rejected_sequences: int = 0
    """In a preference pair, this many sequences at the end belong to the rejected reply."""
    is_group: bool = False
    """The sequences of a group are replies to one prompt. They go into one micro-batch if they fit."""

    @property
    def chosen(self) -> tuple[TokenSequence, ...]:
        """Return the sequences of a pair's chosen reply, or all the sequences of any other example."""
        return self.sequences[: len(self.sequences) - self.rejected_sequences]

    @property
    def is_pair(self) -> bool:
        return self.rejected_sequences > 0

    def __len__(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def supervised_tokens(self) -> int:
        return sum(sequence.supervised_tokens for sequence in self.sequences)


def row_place(example_place: str) -> str:
    """Return the place of an example's row. The parts of a text that was split have places like "line 3 (part 2)"."""
    return example_place.partition(" (part ")[0]


def sequences_of(examples: Iterable[Example]) -> list[TokenSequence]:
    return [sequence for example in examples for sequence in example.sequences]


def smallest_parts(examples: Iterable[Example]) -> list[Example]:
    """Split examples into the smallest parts that have a loss of their own, and so may go in different micro-batches.

    A preference pair stays whole, because its loss compares its replies. Any other example becomes one for each
    sequence.
    """
    parts = []
    for example in examples:
        if example.is_pair:
            parts.append(example)
        else:
            parts += [Example(example.place, (sequence,), example.prompt_key) for sequence in example.sequences]
    return parts


def prompt_key_of(prompt: bytes) -> str:
    """Return the key that is the same for examples with the same prompt, given the bytes of its tokens."""
    return hashlib.sha256(prompt).hexdigest()[:16]


def count_tokens(examples: Iterable[Example]) -> int:
    return sum(map(len, examples))


def count_supervised(examples: Iterable[Example]) -> int:
    return sum(example.supervised_tokens for example in examples)


def fingerprint(examples: Iterable[Example]) -> str:
    """Return a hash of the examples' tokens and loss masks, by which a resumed run recognizes its data."""
    digest = hashlib.sha256()
    for sequence in sequences_of(examples):
        digest.update(len(sequence).to_bytes(4) + sequence.token_ids.tobytes() + sequence.supervised.tobytes())
    return digest.hexdigest()
