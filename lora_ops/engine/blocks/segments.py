"""Runs the delta rule over sequences that share prefixes, so that a prefix's state is computed once.

The sequences form a tree. It is cut wherever it branches, into *segments*, each of which starts from the last state of
its parent. The segments of one depth go into the same kernel calls:

    sequences   S1 S2 a1 a2        depth 0   | S1 S2 | c1 c2 |
                S1 S2 b1           depth 1   | a1 a2 | b1 |
                c1 c2

A state is as large as dozens of tokens' activations. So a branch is moved back to the start of the delta rule's chunk,
and the segment after it *repeats* the tokens in between. It drops their outputs, and adds to their gradients.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_ops.engine.blocks.interface import Batch
from lora_ops.kernels.matmul import accumulation_dtype
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs
from lora_ops.kernels.rows import Rows, upload
from lora_ops.memory.tiling import DELTA_RULE_CHUNK, Tiling

NO_STATE = 0
"""The states of the branches are kept in numbered slots. As a segment's first slot, this one means that it starts from
zeros. As its last slot, it means that nothing starts from its last state."""


class _Segment(NamedTuple):
    """Holds consecutive tokens of one sequence."""

    tokens: NDArray[np.int32]
    repeated: int
    """This many of the first tokens get their output from another segment."""
    depth: int
    first_slot: int
    last_slot: int


class _Call(NamedTuple):
    """Holds the segments of one kernel call. Its tensors are on the device."""

    sequences: Rows
    tokens: Tensor
    is_repeated: Tensor
    """This marks the repeated tokens, (tokens, 1, 1)."""
    outputs: Tensor
    """Each token's output goes to this place, which for a repeated token is one past the batch's last."""
    first_slots: Tensor | None
    """This is None if the segments start from zeros."""
    last_slots: Tensor | None
    """This is None if nothing starts from any of the segments."""


def forward(inputs: DeltaRuleInputs, batch: Batch) -> Tensor:
    """Return the delta rule's output for all the packed tokens, (tokens, heads, value_dim)."""
    if not batch.rows.shared:
        return batch.compute.kernels.delta_rule_forward(inputs, batch.rows, None, False)[0]
    calls, slot_count = _plan(batch.rows, batch.compute.tiling)
    states = _new_states(inputs, slot_count)
    tokens, *head_shape = inputs.v.shape
    out = inputs.v.new_empty(tokens + 1, *head_shape)
    for call in calls:
        out[call.outputs] = _run(call, inputs, states, batch)
    return out[:tokens]


def backward(dout: Tensor, inputs: DeltaRuleInputs, batch: Batch) -> DeltaRuleInputs:
    """Return the gradients of the delta rule's inputs."""
    kernels = batch.compute.kernels
    if not batch.rows.shared:
        return kernels.delta_rule_backward(dout, None, inputs, batch.rows, None)[0]
    calls, slot_count = _plan(batch.rows, batch.compute.tiling)
    states = _new_states(inputs, slot_count)
    for call in calls:
        if call.last_slots is not None:
            _run(call, inputs, states, batch)

    # Many segments may add to a repeated token, and a 16-bit sum would be rounded after each of them.
    sums = [tensor.new_zeros(tensor.shape, dtype=states.dtype) for tensor in inputs]
    dstates = torch.zeros_like(states)
    for call in reversed(calls):
        gradients, dfirst_states = kernels.delta_rule_backward(
            dout[call.tokens].masked_fill_(call.is_repeated, 0),
            _in_slots(dstates, call.last_slots),
            inputs.at(call.tokens),
            call.sequences,
            _in_slots(states, call.first_slots),
        )
        for total, gradient in zip(sums, gradients, strict=True):
            total.index_add_(0, call.tokens, gradient.to(total.dtype))
        if call.first_slots is not None and dfirst_states is not None:
            dstates.index_add_(0, call.first_slots, dfirst_states)
        del gradients, gradient, dfirst_states
    return DeltaRuleInputs(*(total.to(tensor.dtype) for total, tensor in zip(sums, inputs, strict=True)))


def _run(call: _Call, inputs: DeltaRuleInputs, states: Tensor, batch: Batch) -> Tensor:
    """Return the output of one call's tokens, and put its segments' last states into their slots."""
    out, last_states = batch.compute.kernels.delta_rule_forward(
        inputs.at(call.tokens), call.sequences, _in_slots(states, call.first_slots), call.last_slots is not None
    )
    if last_states is not None:
        states[call.last_slots] = last_states
    return out


def _in_slots(states: Tensor, slots: Tensor | None) -> Tensor | None:
    return None if slots is None else states[slots]


def _new_states(inputs: DeltaRuleInputs, slot_count: int) -> Tensor:
    _, heads, value_dim = inputs.v.shape
    dtype = accumulation_dtype(inputs.v.dtype)
    return inputs.v.new_empty(slot_count, heads, inputs.k.shape[2], value_dim, dtype=dtype)


@lru_cache(maxsize=4)
def _plan(rows: Rows, tiling: Tiling) -> tuple[list[_Call], int]:
    """Return the kernel calls, parents first, and the number of slots. The cache lets all layers use one upload."""
    segments = _cut_into_segments(rows)
    by_depth = defaultdict(list)
    for segment in segments:
        by_depth[segment.depth].append(segment)
    max_tokens = tiling.delta_rule_tokens(rows.cu_seqlens[-1])
    calls = [
        _upload_call(together, rows)
        for depth in sorted(by_depth)
        for together in _split_into_calls(by_depth[depth], tiling.delta_rule_segments, max_tokens)
    ]
    return calls, 1 + max(segment.last_slot for segment in segments)


def _cut_into_segments(rows: Rows) -> list[_Segment]:
    """Cut each sequence's part of the tree at the positions where later sequences branch off it."""
    starts = [length // DELTA_RULE_CHUNK * DELTA_RULE_CHUNK for length in rows.shared]
    segments = []
    slot_count = 1
    # This maps each branch on the current sequence's path, by its position, to its slot and the depth after it.
    branches = {0: (NO_STATE, 0)}
    for sequence, tokens in enumerate(rows.host_indices):
        cuts = _branch_positions(starts, sequence)
        for start, stop in pairwise(sorted({starts[sequence], *cuts, len(tokens)})):
            first_slot, depth = branches[start]
            last_slot = NO_STATE
            if stop in cuts:
                last_slot = slot_count
                slot_count += 1
                branches[stop] = (last_slot, depth + 1)
            repeated = max(0, rows.shared[sequence] - start)
            segments.append(_Segment(tokens[start:stop], repeated, depth, first_slot, last_slot))
    return segments


def _branch_positions(starts: list[int], sequence: int) -> set[int]:
    """Return where later sequences branch off this one's own part.

    `starts` has the length that each sequence shares with the one before it, rounded down to a whole chunk.
    """
    positions: list[int] = []
    for start in starts[sequence + 1 :]:
        if start <= starts[sequence]:
            break  # From here on, the sequences have nothing of this one's own part.
        if not positions or start < positions[-1]:
            positions.append(start)
    return set(positions)


def _split_into_calls(segments: list[_Segment], max_segments: int, max_tokens: int) -> Iterator[list[_Segment]]:
    """Yield the segments in groups within both limits, which keep a call's memory within the plan."""
    group: list[_Segment] = []
    tokens = 0
    for segment in segments:
        if len(group) == max_segments or tokens + len(segment.tokens) > max_tokens:
            yield group
            group = []
            tokens = 0
        group.append(segment)
        tokens += len(segment.tokens)
    yield group


def _upload_call(segments: list[_Segment], rows: Rows) -> _Call:
    tokens = np.concatenate([segment.tokens for segment in segments]).astype(np.int64)
    is_repeated = np.concatenate([np.arange(len(segment.tokens)) < segment.repeated for segment in segments])

    def uploaded_if_any(slots: list[int]) -> Tensor | None:
        return upload(np.array(slots, np.int64), rows.device) if set(slots) != {NO_STATE} else None

    return _Call(
        sequences=Rows(tuple(len(segment.tokens) for segment in segments), rows.device),
        tokens=upload(tokens, rows.device),
        is_repeated=upload(is_repeated[:, None, None], rows.device),
        outputs=upload(np.where(is_repeated, rows.cu_seqlens[-1], tokens), rows.device),
        first_slots=uploaded_if_any([segment.first_slot for segment in segments]),
        last_slots=uploaded_if_any([segment.last_slot for segment in segments]),
    )
