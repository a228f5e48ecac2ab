"""Splits a step's examples into micro-batches for gradient accumulation, and those into waves.

A wave is the micro-batches that go through each layer together. With resident weights it is a single micro-batch. With
streamed or sharded weights it is the whole step if memory allows, since every wave fetches every layer twice.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from lora_ops.data.examples import Example, TokenSequence, sequences_of, smallest_parts
from lora_ops.memory.tiling import shared_length

MicroBatch = Sequence[Example]
Wave = Sequence[MicroBatch]


class BatchLimits(NamedTuple):
    """Limits how many tokens are worked on at once."""

    micro_batch_tokens: int
    wave_tokens: int = 0
    """At most this many go through each layer together. With zero, each micro-batch is a wave of its own."""
    generation_bytes: int | None = None
    """The KV cache and the steps of generation may take this much memory. None means whatever is free."""


@dataclass
class Batcher:
    """Groups examples within the limits, which it lowers when a pass has run out of memory."""

    limits: BatchLimits
    packs: bool
    """Whether a micro-batch may hold several examples. Outside the fused path, they might attend to each other."""
    shares_prefixes: bool
    """Whether the engine computes the common start of neighbouring sequences once."""

    def split(self, examples: Iterable[Example]) -> list[Wave]:
        """Return the waves for these examples, in their order. An example that exceeds the limits goes alone."""
        if not self.packs:
            return [[[part]] for part in smallest_parts(examples)]
        return list(self._waves(self._micro_batches(examples)))

    def tokens_in(self, wave: Wave) -> int:
        """Return the number of tokens that the engine computes for a wave."""
        return sum(packed_tokens(micro_batch, self.shares_prefixes) for micro_batch in wave)

    def shrink_waves(self, waves: Sequence[Wave]) -> str | None:
        """Halve the largest wave that has several micro-batches, and describe the change. Return None if none has."""
        sizes = [self.tokens_in(wave) for wave in waves if len(wave) > 1]
        if not sizes:
            return None
        halved = max(sizes) // 2
        self.limits = self.limits._replace(wave_tokens=halved)
        return f"at most {halved:,} tokens, or one micro-batch, going through the layers together"

    def shrink_micro_batches(self, waves: Sequence[Wave], at_least: int = 1) -> str | None:
        """Halve the largest micro-batch that has several examples, and describe the change.

        Return None if there is none, or if it would be left with fewer than `at_least` tokens.
        """
        sizes = [self.tokens_in([micro_batch]) for wave in waves for micro_batch in wave if len(micro_batch) > 1]
        halved = max(sizes, default=0) // 2
        if halved < at_least:
            return None
        self.limits = self.limits._replace(micro_batch_tokens=halved)
        return f"micro-batches of {halved:,} tokens or one row"

    def _micro_batches(self, examples: Iterable[Example]) -> Iterator[MicroBatch]:
        micro_batch: list[Example] = []
        tokens = 0

        def added_tokens(example: Example) -> int:
            previous = micro_batch[-1].sequences[-1] if micro_batch else None
            return packed_tokens([example], self.shares_prefixes, after=previous)

        for example in examples:
            for index, part in enumerate(smallest_parts([example])):
                # A group that is cut in two computes its prompt twice, so it rather begins a new micro-batch.
                needs_room = example if example.is_group and index == 0 else part
                if micro_batch and tokens + added_tokens(needs_room) > self.limits.micro_batch_tokens:
                    yield micro_batch
                    micro_batch = []
                    tokens = 0
                tokens += added_tokens(part)
                micro_batch.append(part)
        if micro_batch:
            yield micro_batch

    def _waves(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Wave]:
        wave: list[MicroBatch] = []
        tokens = 0
        for micro_batch in micro_batches:
            added = packed_tokens(micro_batch, self.shares_prefixes)
            if wave and tokens + added > self.limits.wave_tokens:
                yield wave
                wave = []
                tokens = 0
            wave.append(micro_batch)
            tokens += added
        if wave:
            yield wave


def packed_tokens(examples: Sequence[Example], shares_prefixes: bool, after: TokenSequence | None = None) -> int:
    """Return the number of tokens that the examples add to a micro-batch whose last sequence so far is `after`."""
    sequences = sequences_of(examples)
    total = sum(map(len, sequences))
    if not shares_prefixes:
        return total
    neighbours = pairwise([after, *sequences] if after else sequences)
    return total - sum(shared_length(first.token_ids, second.token_ids) for first, second in neighbours)


def longest_first(examples: Sequence[Example]) -> list[int]:
    """Return the indices of the examples by falling length, which is the order in which they are batched."""
    return sorted(range(len(examples)), key=lambda index: len(examples[index]), reverse=True)
