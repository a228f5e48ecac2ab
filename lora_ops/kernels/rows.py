"""Describes where the sequences of a packed batch lie, and holds the options of attention over them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy host values to a device. A copy to a GPU goes through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@dataclass(frozen=True)
class Rows:
    """Describes the sequences that lie end to end in a packed batch.

    A sequence may begin with the same tokens as the one before it, and the batch then holds those tokens only once.
    The sequences `a b c` and `a b d e` are packed as `a b c d e`, with `lengths=(3, 2)` and `shared=(0, 2)`.
    """

    lengths: tuple[int, ...]
    """This counts each sequence's own tokens, which are those after its shared prefix."""
    device: torch.device
    shared: tuple[int, ...] = ()
    """This counts the leading tokens that each sequence shares with the one before. It is empty if none shares any."""

    @cached_property
    def cu_seqlens(self) -> list[int]:
        """Return the offset at which each sequence's own tokens begin, followed by the batch's total length."""
        return [0, *accumulate(self.lengths)]

    @cached_property
    def spans(self) -> list[slice]:
        """Return the slice of the batch that holds each sequence's own tokens."""
        return [slice(start, stop) for start, stop in pairwise(self.cu_seqlens)]

    @cached_property
    def host_indices(self) -> list[NDArray[np.int32]]:
        """Return the batch index of every token of each sequence, its shared prefix included."""
        indices = [np.arange(span.start, span.stop, dtype=np.int32) for span in self.spans]
        for sequence, prefix_length in enumerate(self.shared):
            prefix = indices[sequence - 1][:prefix_length]
            indices[sequence] = np.concatenate([prefix, indices[sequence]])
        return indices

    @cached_property
    def indices(self) -> tuple[Tensor, ...]:
        """Return `host_indices` as tensors on the device. They are uploaded in one copy."""
        full_lengths = [len(indices) for indices in self.host_indices]
        return tuple(upload(np.concatenate(self.host_indices), self.device).split(full_lengths))

    def shared_by(self, sequence: int) -> int:
        """Return the length of the prefix that the sequence at this index shares with the one before it."""
        return self.shared[sequence] if self.shared else 0


class AttentionOptions(NamedTuple):
    """Holds the settings of one layer's causal attention."""

    scale: float
    """The dot products of queries and keys are multiplied by this."""
    window: int | None = None
    """Under a sliding window, a query sees this many keys, its own included."""
    softcap: float | None = None
    """If this is set, each score becomes softcap·tanh(score / softcap)."""
    sinks: Tensor | None = None
    """Attention sinks are (heads,) frozen logits. Each joins every softmax of its head, but has no value vector."""


AttentionForward = Callable[[Tensor, Tensor, Tensor, Rows, AttentionOptions], tuple[Tensor, Tensor]]
AttentionBackward = Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Rows, AttentionOptions], tuple[Tensor, Tensor, Tensor]
]
