"""Choosing the fastest way to take a step within a budget. `plan` and `train` both decide here."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lora_ops.architectures.execution import DTYPE_BYTES, Execution
from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.spec import ModelSpec
from lora_ops.choices import EnginePath, MemoryPolicy
from lora_ops.memory.autograd import GeneralFootprint, PeftFootprint
from lora_ops.memory.footprint import CheckpointPolicy, Footprint
from lora_ops.memory.fused import FusedFootprint
from lora_ops.memory.setup import Setup
from lora_ops.memory.tiling import Tiling, tiling_for

USABLE_SHARE = 0.85
"""Of the memory left for a step. The rest goes to fragmentation and the libraries' workspaces."""
MAX_SHARDS = 64
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


def footprint_for(path: EnginePath, setup: Setup, tiling: Tiling) -> Footprint:
    kinds: dict[EnginePath, Any] = {"fused": FusedFootprint, "general": GeneralFootprint, "stock": PeftFootprint}
    footprint: Footprint = kinds[path](setup, tiling)
    return footprint


def estimate(
    spec: ModelSpec,
    lora: LoraSpec,
    execution: Execution,
    device: str,
    quantized: bool,
    shards: int,
    threads: int,
    native: bool,
) -> Footprint:
    """The footprint of a run that is not loaded yet."""
    setup = Setup(
        spec=spec,
        device=device,
        ranks=lora.ranks(spec),
        dropout=lora.dropout > 0,
        dora=lora.dora,
        element_size=DTYPE_BYTES[execution.precision.dtype],
        weight_size=DTYPE_BYTES[execution.precision.weight_dtype],
        quantized=quantized,
        shards=shards,
        threads=threads,
        native=native and device == "cpu" and execution.precision.dtype != "float16",
    )
    return footprint_for(execution.path, setup, tiling_for(device))


@dataclass(frozen=True)
class Budget:
    bytes: int
    runtime: int | None = None
    """What the runtime takes of it before any tensor. None if the budget is for tensors alone."""
    host_bytes: int | None = None
    """What a GPU's host has free for offloading, where that is known."""

    def for_step(self, setup: Setup) -> int:
        left = self.bytes - setup.resident_bytes
        return left if self.runtime is None else int(USABLE_SHARE * (left - self.runtime))

    def overhead(self, step_bytes: int) -> int:
        return 0 if self.runtime is None else self.runtime + int(step_bytes / USABLE_SHARE) - step_bytes


class Choice(NamedTuple):
    policy: CheckpointPolicy
    tokens: int
    """In a micro-batch."""
    fits: bool


@dataclass(frozen=True)
class Planner:
    footprint: Footprint
    budget: Budget
    memory: MemoryPolicy
    longest_row: int
    """In tokens, over all its sequences."""
    sequences_per_row: int = 1

    def choose(self, wanted_tokens: int, multiple_of: int = 1) -> Choice:
        """The fastest that fits, or else the smallest."""
        footprint, wanted = self.footprint, max(self.longest_row, wanted_tokens)
        tokens = self._max_tokens(self._policy("keep"), wanted)
        if self.memory == "auto":
            efficient = min(wanted, footprint.tiling.efficient_tokens)
            tokens = max(tokens, self._max_tokens(self._policy("recompute"), efficient))
        tokens = max(self.longest_row, tokens - tokens % multiple_of)
        policy = footprint.fastest_policy(tokens, self._room) if self.memory == "auto" else self._policy("keep")
        return Choice(policy, tokens, self._fits(tokens, policy))

    def longest_sequence(self) -> int:
        return max(self._max_tokens(self._policy(name)) for name in ("recompute", "offload")) // self.sequences_per_row

    def fits(self) -> bool:
        return any(self._fits(self.longest_row, self._policy(name)) for name in ("recompute", "offload"))

    def host_is_too_small(self, tokens: int, policy: CheckpointPolicy) -> bool:
        host = self.budget.host_bytes
        return policy.offload and host is not None and self.footprint.offloaded_bytes(tokens) > host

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
        experts = {name for name, linear in setup.spec.named_linears() if linear.is_parameter} & setup.ranks.keys()
        attention = {name: rank for name, rank in setup.ranks.items() if name.rpartition(".")[2] in _ATTENTION}
        if experts and attention and self._with(ranks=attention).fits():
            yield f"--targets {','.join(_ATTENTION)}"
        if not setup.quantized and self._with(quantized=True).fits():
            yield "--quantize nf4"
        # A CPU's processes share one memory, so sharding gains them nothing.
        counts = () if setup.on_cpu else range(setup.shards + 1, MAX_SHARDS + 1)
        for quantized in sorted({setup.quantized, True}):
            shards = next((count for count in counts if self._with(shards=count, quantized=quantized).fits()), None)
            if shards and not self._with(quantized=quantized).fits():
                yield f"--nproc {shards} --shard" + ("" if quantized == setup.quantized else " --quantize nf4")

    @property
    def _room(self) -> int:
        return self.budget.for_step(self.footprint.setup)

    def _fits(self, tokens: int, policy: CheckpointPolicy) -> bool:
        return self.footprint.step_bytes(tokens, policy) <= self._room and not self.host_is_too_small(tokens, policy)

    def _max_tokens(self, policy: CheckpointPolicy, limit: int = 2**26) -> int:
        return bisect_left(range(1, limit + 1), True, key=lambda tokens: not self._fits(tokens, policy))

    def _policy(self, if_auto: MemoryPolicy) -> CheckpointPolicy:
        return CheckpointPolicy.of(if_auto if self.memory == "auto" else self.memory, len(self.footprint.setup.layers))

    def _with(self, **changes: Any) -> "Planner":
        return replace(self, footprint=replace(self.footprint, setup=replace(self.footprint.setup, **changes)))
