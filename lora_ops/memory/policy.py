"""Choosing the fastest way to take a step within a budget. `plan` and `train` both decide here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lora_ops.choices import MemoryPolicy
from lora_ops.memory.footprint import Footprint, Saving
from lora_ops.memory.setup import Setup

USABLE_SHARE = 0.85
"""Of the memory left for a step. The rest goes to fragmentation and the libraries' workspaces."""
MOST_SHARDS = 64


@dataclass(frozen=True)
class Budget:
    bytes: int
    runtime: int | None = None
    """What the runtime takes of it before any tensor. None if the budget is for tensors alone."""

    def for_step(self, setup: Setup) -> int:
        left = self.bytes - setup.resident_bytes
        return left if self.runtime is None else int(USABLE_SHARE * (left - self.runtime))

    def overhead(self, step_bytes: int) -> int:
        return 0 if self.runtime is None else self.runtime + int(step_bytes / USABLE_SHARE) - step_bytes


class Choice(NamedTuple):
    saving: Saving
    tokens: int
    """In a micro-batch."""
    fits: bool


@dataclass(frozen=True)
class Planner:
    footprint: Footprint
    budget: Budget
    memory: MemoryPolicy
    longest_row: int

    def choose(self, wanted_tokens: int, granule: int = 1) -> Choice:
        """The fastest that fits, or else the smallest. Micro-batches are a multiple of `granule` tokens."""
        footprint, room = self.footprint, self._room
        fastest = self._saving("keep")
        wanted = max(self.longest_row, wanted_tokens)
        tokens = footprint.most_tokens(fastest, room, wanted)
        if self.memory == "auto":
            efficient = min(wanted, footprint.tiling.efficient_tokens)
            tokens = max(tokens, footprint.most_tokens(self._saving("recompute"), room, efficient))
        tokens = max(self.longest_row, tokens - tokens % granule)
        saving = footprint.fastest_saving(tokens, room) if self.memory == "auto" else fastest
        return Choice(saving, tokens, footprint.step_bytes(tokens, saving) <= room)

    def longest_sequence(self) -> int:
        return self.footprint.most_tokens(self._saving("offload"), self._room)

    def fits(self) -> bool:
        return self.footprint.step_bytes(self.longest_row, self._saving("offload")) <= self._room

    def remedies(self) -> Iterator[str]:
        """Flags that would each make the run fit, the least drastic first."""
        setup = self.footprint.setup
        if self.memory != "auto":
            policies: tuple[MemoryPolicy, ...] = ("recompute", "offload")
            yield from [f"--memory {name}" for name in policies if replace(self, memory=name).fits()][:1]
        if (longest := self.longest_sequence()) > 1:
            yield f"--max-length {longest}"
        if (
            setup.weight_size > 2
            and self._with(weight_size=2, element_size=setup.element_size if setup.on_cpu else 2).fits()
        ):
            yield "--weight-dtype bfloat16" if setup.on_cpu else "--dtype bfloat16"
        if not setup.quantized and self._with(quantized=True).fits():
            yield "--quantize nf4"
        # A CPU's processes share one memory, so sharding gains them nothing.
        counts = () if setup.on_cpu else range(setup.shards + 1, MOST_SHARDS + 1)
        for quantized in sorted({setup.quantized, True}):
            shards = next((count for count in counts if self._with(shards=count, quantized=quantized).fits()), None)
            if shards and not self._with(quantized=quantized).fits():
                yield f"--nproc {shards} --shard" + " --quantize nf4" * (quantized and not setup.quantized)

    @property
    def _room(self) -> int:
        return self.budget.for_step(self.footprint.setup)

    def _saving(self, if_auto: MemoryPolicy) -> Saving:
        return Saving.of(if_auto if self.memory == "auto" else self.memory, self.footprint.setup.shape.layers)

    def _with(self, **changes: int) -> "Planner":
        setup = replace(self.footprint.setup, **changes)  # type: ignore[arg-type]
        return replace(self, footprint=replace(self.footprint, setup=setup))
