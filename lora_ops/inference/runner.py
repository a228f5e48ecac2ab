"""Defines what the generator asks of a model: to compute some tokens of several sequences, and to return logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

AdapterName = str | None
"""A request names one of the generator's models by this. A generator with only one model calls it None."""
State = dict[int, Any]
"""Each recurrent layer keeps here, under its index, what a sequence carries from one token to the next."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Chunk:
    """Holds the consecutive tokens of one sequence that a step computes: part of a prompt, or the newest token."""

    adapter: AdapterName
    token_ids: list[int]
    slots: NDArray[np.int32]
    """These are the KV cache's slots of the whole sequence so far. The last ones are for this chunk's own tokens."""
    state: State
    """The runner updates this in place."""
    rope_length: int
    """RoPE takes the frequencies for a sequence of this length, or for each token's own position if that is higher."""
    rope_axes: NDArray[np.int64] | None = None
    """Under M-RoPE, a sequence with an image has its tokens' positions here, (3, tokens)."""
    logit_count: int
    """Logits are wanted after this many of the chunk's last tokens. It is at most 1, unless a prompt is scored."""

    @property
    def start(self) -> int:
        """Return the position of the chunk's first token."""
        return len(self.slots) - len(self.token_ids)


class CacheSpoiled(Exception):
    """Says that a runner may have written wrong values to the KV cache, and will get the next step right."""


class Runner(Protocol):
    """Runs a model's forward pass with a KV cache. It owns the cache's tensors, and the scheduler assigns slots."""

    @property
    def slot_bytes(self) -> int:
        """Return the size of one token's keys and values in all the layers, with any copy that a step makes."""

    @property
    def state_bytes(self) -> int:
        """Return the size of one sequence's `State`, which is zero without recurrent layers."""

    @property
    def takes_one_sequence(self) -> bool:
        """Return whether the runner must get one request at a time, from its first token, with the prompt whole."""

    def held_bytes(self) -> int:
        """Return the memory that the runner keeps from step to step, apart from the model's own."""

    def resize(self, slot_count: int, capacity: int) -> None:
        """Give the KV cache at least this many slots, and keep what they hold. The budget has room for `capacity`."""

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Compute the chunks, and return the logits that they want, (rows, vocabulary), in at least float32.

        No chunk reads a slot that only another chunk of the same step fills.
        """
