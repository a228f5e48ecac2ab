"""Computes both passes of a causal convolution over the packed batch, and of LFM2's block that is built on it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from lora_ops.engine.blocks.interface import Batch, LazyInput
from lora_ops.engine.blocks.projection import Projection, ProjectionGroup
from lora_ops.kernels.matmul import upcast
from lora_ops.kernels.rows import Rows, upload


@dataclass(frozen=True)
class CausalConvolution:
    """Mixes each token with the few before it in its sequence, which may lie in a shared prefix. It is frozen."""

    module: nn.Module
    """This is transformers' `Conv1d`. Its weight is fetched for each pass, since it may be sharded."""

    @property
    def filters(self) -> Tensor:
        """Return the filters, (channels, taps). The last tap is for the token itself."""
        return cast(Tensor, self.module.weight).data[:, 0]

    @property
    def bias(self) -> Tensor | None:
        return cast(Tensor | None, self.module.bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Return the convolution of x, (tokens, channels), in the same shape."""
        filters = self.filters
        return batch.compute.kernels.convolve(x, filters, self.bias, _neighbours(batch.rows, filters.shape[1]).earlier)

    def backward(self, dy: Tensor, batch: Batch) -> Tensor:
        """Return dx, which is the convolution of dy with each token's later neighbours."""
        filters = self.filters
        neighbours = _neighbours(batch.rows, filters.shape[1])
        dx = batch.compute.kernels.convolve(dy, filters, None, neighbours.later)
        if links := neighbours.into_prefixes:
            # Many sequences may add to one token, and a 16-bit sum would be rounded after each of them.
            terms = upcast(dy[links.readers]).mul_(filters.T[links.taps])
            dx[links.prefix_tokens] = upcast(dx[links.prefix_tokens]).index_add_(0, links.places, terms).to(dx.dtype)
        return dx


class _PrefixLinks(NamedTuple):
    """Lists each time that one of a sequence's first tokens reads a token of its shared prefix."""

    readers: Tensor
    taps: Tensor
    places: Tensor
    """This is the place in `prefix_tokens` of the token that is read."""
    prefix_tokens: Tensor
    """These are the prefixes' tokens that are read, without duplicates."""


class _Neighbours(NamedTuple):
    """Says which tokens a convolution mixes. The two tables are (taps, tokens), with -1 where there is none."""

    earlier: Tensor
    """These are the tokens that each token reads."""
    later: Tensor
    """These are the tokens that read each token, among those that its own sequence adds to the batch."""
    into_prefixes: _PrefixLinks | None


@lru_cache(maxsize=4)
def _neighbours(rows: Rows, taps: int) -> _Neighbours:
    """Work out a batch's neighbours on the host. The cache lets all layers use one upload of them."""
    earlier = np.empty((taps, rows.cu_seqlens[-1]), np.int64)
    for sequence, span in enumerate(rows.spans):
        padded = np.concatenate([np.full(taps - 1, -1), rows.host_indices[sequence]])
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps)
        earlier[:, span] = windows[rows.shared_by(sequence) :].T

    link_taps, readers = np.nonzero(earlier >= 0)
    read = earlier[link_taps, readers]
    first_own_tokens = np.repeat(rows.cu_seqlens[:-1], rows.lengths)
    is_own = read >= first_own_tokens[readers]
    later = np.full_like(earlier, -1)
    later[link_taps[is_own], read[is_own]] = readers[is_own]

    links = None
    if not is_own.all():
        prefix_tokens, places = np.unique(read[~is_own], return_inverse=True)
        arrays = (readers[~is_own], link_taps[~is_own], places, prefix_tokens)
        links = _PrefixLinks(*(upload(array, rows.device) for array in arrays))
    return _Neighbours(upload(earlier, rows.device), upload(later, rows.device), links)


class ShortConvSaved(NamedTuple):
    """Holds what is costly to recompute."""

    projected: list[Tensor]
    """This has the output of the one input projection, (tokens, 3·hidden)."""
    input_us: list[Tensor | None]
    output_u: Tensor | None


@dataclass(frozen=True, kw_only=True)
class ShortConvBlock:
    """Runs LFM2's gated convolution, y = Out(c·conv(b·v)), where the input projection gives b, c and v."""

    inputs: ProjectionGroup
    convolution: CausalConvolution
    output: Projection

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, ShortConvSaved]:
        projected, input_us = self.inputs.forward(x(), batch)
        b, c, v = projected[0].chunk(3, dim=1)
        gated = self.convolution.forward(b * v, batch).mul_(c)
        y, output_u = self.output.forward(batch.select_outputs(gated), batch)
        return y, ShortConvSaved(projected, input_us, output_u)

    def backward(
        self, dy: Tensor, x: LazyInput, saved: ShortConvSaved | None, batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        if saved is None:
            saved = self.forward(x, batch)[1]
        b, c, v = saved.projected[0].chunk(3, dim=1)
        convolved = self.convolution.forward(b * v, batch)
        dgated = self.output.backward(dy, batch.select_outputs(convolved * c), saved.output_u, batch)
        dgated = batch.select_outputs_backward(dgated)

        dc = convolved.mul_(dgated)
        dproduct = self.convolution.backward(dgated.mul_(c), batch)
        del convolved, dgated
        dprojected = torch.empty_like(saved.projected[0])
        db_part, dc_part, dv_part = dprojected.chunk(3, dim=1)
        torch.mul(dproduct, v, out=db_part)
        dc_part.copy_(dc)
        torch.mul(dproduct, b, out=dv_part)
        del dc, dproduct
        return self.inputs.backward([dprojected], x(), saved.input_us, batch, needs_dx)
