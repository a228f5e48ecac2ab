"""A row of the data as the model sees it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TokenSequence:
    token_ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    """Which tokens are to be predicted. Never the first."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.supervised))

    def truncated(self, length: int) -> "TokenSequence":
        if len(self) <= length:
            return self
        return TokenSequence(self.token_ids[:length].copy(), self.supervised[:length].copy())


@dataclass(frozen=True, slots=True)
class Example:
    place: str
    sequences: tuple[TokenSequence, ...]
    """Several where the chat template rewrites earlier turns, so that a reply's prompt is not what came before it."""
    prompt_key: str = ""
    """Equal for rows that ask the same."""
    rejected_sequences: int = 0
    """In a preference pair, how many of the sequences, at the end, are the rejected reply's."""
    reference: tuple[float, ...] = ()
    """For DPO, the reference model's log-probabilities of the chosen reply and of the rejected one."""

    @property
    def chosen(self) -> tuple[TokenSequence, ...]:
        return self.sequences[: len(self.sequences) - self.rejected_sequences]

    def __len__(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def supervised_tokens(self) -> int:
        return sum(sequence.supervised_tokens for sequence in self.sequences)


def sequences_of(rows: Iterable[Example]) -> list[TokenSequence]:
    return [sequence for row in rows for sequence in row.sequences]


def count_tokens(rows: Iterable[Example]) -> int:
    return sum(map(len, rows))


def count_supervised(rows: Iterable[Example]) -> int:
    return sum(row.supervised_tokens for row in rows)


def fingerprint(rows: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for sequence in sequences_of(rows):
        digest.update(len(sequence).to_bytes(4) + sequence.token_ids.tobytes() + sequence.supervised.tobytes())
    return digest.hexdigest()
