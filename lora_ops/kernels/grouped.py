"""Describes the operands of a MoE's grouped matmuls: rows that are sorted by expert, and the experts' matrices.

A *row* is one token on its way through one of its experts, so a batch has tokens·top_k of them.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lora_ops.kernels.nf4 import dequantize, expert_state

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState


@dataclass(frozen=True, kw_only=True)
class Section:
    """Describes a section of the sorted rows, in which each expert's rows form one group."""

    span: slice
    """This is the section's place among all the sorted rows."""
    offsets: Tensor
    """These (experts + 1,) offsets bound each expert's rows. They count from the start of the section."""
    experts: Tensor
    """This is each row's expert, (rows,)."""
    tokens: Tensor
    """This is each row's token, (rows,)."""
    rows_by_token: Tensor
    """These are the places of each token's rows among all the sorted rows, (tokens, top_k)."""

    @classmethod
    def sort(cls, chosen: Tensor, experts: int, section_rows: int) -> list["Section"]:
        """Sort the rows by expert, given each token's experts, (tokens, top_k), and cut them into sections.

        A section has at most `section_rows` rows. The host learns nothing of the routing, and so does not wait.
        """
        top_k = chosen.shape[1]
        sorted_experts, order = chosen.flatten().sort(stable=True)
        row_count = order.shape[0]
        offsets = torch.searchsorted(sorted_experts, torch.arange(experts + 1, device=order.device), out_int32=True)
        tokens = order // top_k
        places = torch.arange(row_count, device=order.device)
        rows_by_token = torch.empty_like(order).scatter_(0, order, places).view_as(chosen)

        sections = []
        for start in range(0, row_count, section_rows):
            span = slice(start, min(start + section_rows, row_count))
            is_whole = row_count <= section_rows
            own_offsets = offsets if is_whole else (offsets - start).clamp_(0, span.stop - start)
            sections.append(
                cls(
                    span=span,
                    offsets=own_offsets,
                    experts=sorted_experts[span],
                    tokens=tokens[span],
                    rows_by_token=rows_by_token,
                )
            )
        return sections

    @cached_property
    def on_host(self) -> list[tuple[int, slice]]:
        """Return each expert that has rows, with those rows. On a GPU this makes the host wait."""
        bounds = enumerate(pairwise(self.offsets.tolist()))
        return [(expert, slice(start, stop)) for expert, (start, stop) in bounds if stop > start]


class ExpertMatrices(NamedTuple):
    """Holds a matrix (out, in) for each expert, in the form in which they are stored."""

    stored: Tensor
    """This is (experts, out, in). In NF4, it is the packed bytes of each expert, (experts, bytes)."""
    is_transposed: bool = False
    """If this is true, each matrix is stored as (in, out)."""
    scales: "QuantState | None" = None
    """In NF4, these are the experts' scales as `nf4.stack_states` gives them."""

    @property
    def stored_shape(self) -> tuple[int, int]:
        """Return the height and width of one expert's matrix as it is stored."""
        height, width = self.scales.shape if self.scales else self.stored.shape[1:]
        return height, width

    @property
    def outputs(self) -> int:
        height, width = self.stored_shape
        return width if self.is_transposed else height

    def transposed(self) -> "ExpertMatrices":
        """Return the transposes of the matrices, without a copy."""
        return ExpertMatrices(self.stored, not self.is_transposed, self.scales)

    def dense(self, expert: int) -> Tensor:
        """Return one expert's matrix, (out, in), which is dequantized if it is in NF4."""
        matrix = self.stored[expert]
        if self.scales:
            matrix = dequantize(matrix, expert_state(self.scales, expert))
        return matrix.T if self.is_transposed else matrix


class LowRank(NamedTuple):
    """Holds the two factors of a term u·Bᵀ that a grouped matmul adds to its result."""

    u: Tensor
    """This is (rows, rank)."""
    b: Tensor
    """This is (experts, out, rank), with any strides."""
