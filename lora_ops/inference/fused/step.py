"""Lays out a step's chunks as the layers see them: first one token of each decoding sequence, and then the prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_ops.architectures.spec import RopeSpec
from lora_ops.engine.blocks.interface import Batch, RopeTables
from lora_ops.engine.rope import Positions
from lora_ops.inference.runner import AdapterName, Chunk
from lora_ops.inference.slots import SlotTensors
from lora_ops.kernels.cache import CachedSequences
from lora_ops.kernels.rows import upload


class AdapterSpan(NamedTuple):
    """Says that these consecutive tokens of a step belong to one adapter."""

    adapter: AdapterName
    tokens: slice


class Layout:
    """Holds a step's chunks in the order of their tokens, which keeps those of each adapter together."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        def place(index: int) -> tuple[bool, str]:
            return len(chunks[index].token_ids) > 1, chunks[index].adapter or ""

        order = sorted(range(len(chunks)), key=place)
        self.chunks = [chunks[index] for index in order]
        self.decoding = [chunk for chunk in self.chunks if len(chunk.token_ids) == 1]
        self.spans: list[slice] = []
        """These are the tokens of each of `chunks`."""
        for chunk in self.chunks:
            start = self.spans[-1].stop if self.spans else 0
            self.spans.append(slice(start, start + len(chunk.token_ids)))
        span_by_index = dict(zip(order, self.spans, strict=True))
        self.logit_tokens: list[int] = []
        """Logits are wanted after these tokens, which are in the order in which the chunks were given."""
        for index, chunk in enumerate(chunks):
            stop = span_by_index[index].stop
            self.logit_tokens += range(stop - chunk.logit_count, stop)

    @property
    def prompts(self) -> list[tuple[Chunk, slice]]:
        """Return the chunks of more than one token, each with its tokens."""
        return list(zip(self.chunks, self.spans, strict=True))[len(self.decoding) :]

    def adapter_spans(self) -> list[AdapterSpan]:
        return adapter_spans([chunk.adapter for chunk in self.chunks], self.spans)

    def token_ids(self) -> Tensor:
        return torch.tensor([token_id for chunk in self.chunks for token_id in chunk.token_ids])

    def positions(self) -> Positions:
        own = np.concatenate([np.arange(chunk.start, len(chunk.slots)) for chunk in self.chunks])
        lengths = [len(chunk.token_ids) for chunk in self.chunks]
        last = np.repeat([chunk.rope_length - 1 for chunk in self.chunks], lengths)
        last = np.maximum(own, last)
        if any(chunk.rope_axes is not None for chunk in self.chunks):
            own = np.tile(own, (3, 1))
            for chunk, span in zip(self.chunks, self.spans, strict=True):
                if chunk.rope_axes is not None:
                    own[:, span] = chunk.rope_axes
        return Positions(torch.from_numpy(own), torch.from_numpy(last))

    def new_slots(self, device: torch.device) -> Tensor:
        """Return the slot that each token's keys and values go into, (tokens,)."""
        return upload(np.concatenate([chunk.slots[chunk.start :] for chunk in self.chunks]), device)

    def cached_sequences(self, table_width: int, device: torch.device) -> CachedSequences:
        """Return where the tokens of the decoding sequences are in the cache."""
        table = np.zeros((len(self.decoding), table_width), np.int32)
        for row, chunk in zip(table, self.decoding, strict=True):
            row[: len(chunk.slots)] = chunk.slots
        lengths = np.array([len(chunk.slots) for chunk in self.decoding], np.int32)
        return CachedSequences(upload(table, device), upload(lengths, device))


def adapter_spans(adapters: Sequence[AdapterName], spans: Sequence[slice]) -> list[AdapterSpan]:
    """Join consecutive spans that have the same adapter."""
    joined = []
    for adapter, group in groupby(zip(adapters, spans, strict=True), key=lambda pair: pair[0]):
        own_spans = [span for _, span in group]
        joined.append(AdapterSpan(adapter, slice(own_spans[0].start, own_spans[-1].stop)))
    return joined


class StepInputs(NamedTuple):
    """Holds all the tensors that differ between two decoding steps of one shape. They are on the device."""

    x: Tensor
    """The first layer's input is (tokens, hidden). The layers add their updates to it in place."""
    per_layer_inputs: tuple[Tensor, ...]
    rope: Mapping[RopeSpec, RopeTables]
    new_slots: Tensor
    decoding: CachedSequences


@dataclass(frozen=True, kw_only=True)
class Step(Batch):
    """Adds to the engine's `Batch` what the blocks of generation need."""

    layout: Layout
    inputs: StepInputs
    adapters: Sequence[AdapterSpan]
    prompt_slots: Sequence[Tensor]
    """For each of `layout.prompts`, this has the slots of its whole sequence on the device."""
    cache: SlotTensors


def as_step(batch: Batch) -> Step:
    """Return the batch that an engine's block has passed on, which during generation is always a `Step`."""
    assert isinstance(batch, Step)
    return batch
