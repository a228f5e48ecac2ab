"""Where the rows of a packed batch lie, and what attention needs to know besides."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy from the host without making the host wait for the GPU, as a copy from pageable memory would."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass(frozen=True)
class Rows:
    """The rows that lie end to end in a packed batch."""

    lengths: tuple[int, ...]
    device: torch.device
    shared: tuple[int, ...] = ()
    """For each row, the leading tokens that it has in common with the row before. `lengths` counts only the rest."""

    @cached_property
    def cu_seqlens(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise(self.cu_seqlens)]

    @cached_property
    def host_indices(self) -> list[NDArray[np.int32]]:
        """For each row, where all its tokens lie, the shared ones first."""
        indices = [np.arange(span.start, span.stop, dtype=np.int32) for span in self.spans]
        for row, count in enumerate(self.shared):
            indices[row] = np.concatenate([indices[row - 1][:count], indices[row]])
        return indices

    @cached_property
    def indices(self) -> tuple[Tensor, ...]:
        lengths = [len(each) for each in self.host_indices]
        return tuple(upload(np.concatenate(self.host_indices), self.device).split(lengths))

    def shared_by(self, row: int) -> int:
        return self.shared[row] if self.shared else 0


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, a frozen logit that joins every softmax and has no value."""
