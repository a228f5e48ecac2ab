"""Chooses the fastest way to take a step within a budget. `plan` and `train` both decide here."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lora_ops.architectures.execution import DTYPE_BYTES, Execution
from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.spec import ModelSpec
from lora_ops.choices import EnginePath, MemoryPolicy, StreamWeights
from lora_ops.memory.autograd import GeneralFootprint, PeftFootprint
from lora_ops.memory.footprint import CheckpointPolicy, Footprint
from lora_ops.memory.fused import FusedFootprint
from lora_ops.memory.generation import NO_GENERATION, GenerationNeeds
from lora_ops.memory.setup import Setup
from lora_ops.memory.tiling import Tiling, tiling_for
from mlkit_core.spelling import flag

USABLE_SHARE = 0.85
"""A step may use this fraction of the memory that is left. The rest goes to fragmentation and libraries' workspaces."""
MAX_SHARDS = 64
MAX_TOKENS = 2**26
_ATTENTION_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
_CHECKPOINTING_POLICIES: tuple[MemoryPolicy, ...] = ("recompute", "offload")
"""These policies need less memory than keep does. The faster one comes first."""


def footprint_for(path: EnginePath, setup: Setup, tiling: Tiling) -> Footprint:
    """Return the estimator for a run on this path of the engine."""
    if path == "fused":
        return FusedFootprint(setup, tiling)
    if path == "general":
        return GeneralFootprint(setup, tiling)
    return PeftFootprint(setup, tiling)


def estimate(
    spec: ModelSpec,
    lora: LoraSpec,
    execution: Execution,
    device: str,
    quantized: bool,
    shards: int,
    threads: int,
    native: bool,
    triton: bool = True,
) -> Footprint:
    """Return the footprint of a run whose model is not loaded yet.

    `native` says that the C kernels may run on a CPU, and `triton` that the Triton kernels may run on a GPU.
    """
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
        # A GPU that computes in float16 may be too old for some of the kernels.
        triton=triton and device == "cuda" and execution.precision.dtype == "bfloat16",
    )
    return footprint_for(execution.path, setup, tiling_for(device))


@dataclass(frozen=True)
class Budget:
    """Says how much of one device's memory a run may use."""

    bytes: int
    runtime: int | None = None
    """The runtime takes this much of the budget before any tensor. It is None if the budget is for tensors alone."""
    host_bytes: int | None = None
    """A GPU's host has this much free for offloading. It is None where that is not known."""
    reserved: int = 0
    """Another model on the device, such as a teacher, keeps this much for its weights."""

    def for_step(self, setup: Setup) -> int:
        """Return the bytes that are left for a step, beside the weights, the adapter and its optimizer state."""
        left = self.bytes - self.reserved - setup.resident_bytes
        if self.runtime is None:
            return left
        return int(USABLE_SHARE * (left - self.runtime))

    def overhead(self, step_bytes: int) -> int:
        """Return the allowance for all that is not a tensor: the runtime, and the fragmentation of such a step."""
        if self.runtime is None:
            return 0
        fragmentation = int(step_bytes / USABLE_SHARE) - step_bytes
        return self.runtime + fragmentation


class MemoryPlan(NamedTuple):
    """Describes the way of taking a step that the planner has chosen."""

    footprint: Footprint
    """Its setup says which weights are streamed."""
    policy: CheckpointPolicy
    tokens: int
    """A micro-batch has this many tokens."""
    wave_tokens: int
    """This many tokens go through each layer together. It is zero if each micro-batch goes through them alone."""
    fits: bool

    @property
    def tokens_at_once(self) -> int:
        """Return the number of tokens whose activations are held at the same time."""
        return max(self.tokens, self.wave_tokens)

    @property
    def step_bytes(self) -> int:
        return self.footprint.step_bytes(self.tokens, self.policy, self.wave_tokens)

    @property
    def offloaded_bytes(self) -> int:
        return self.footprint.offloaded_bytes(self.tokens_at_once) if self.policy.offload else 0

    def waves_in(self, step_tokens: int) -> int:
        """Return how many times a step of this size goes through the layers."""
        return max(1, math.ceil(step_tokens / self.tokens_at_once))


@dataclass(frozen=True)
class Planner:
    """Searches for the micro-batch size, the checkpointing policy and the streamed layers that fit a budget.

    It answers "what if" questions by asking a copy of itself that has one setting changed.
    """

    footprint: Footprint
    """This is the footprint with no weights streamed."""
    budget: Budget
    memory: MemoryPolicy
    longest_row: int
    """The longest example has this many tokens, over all its sequences. No micro-batch can be smaller."""
    sequences_per_row: int = 1
    """An example has this many sequences, which is two for a preference pair."""
    stream_weights: StreamWeights = "off"
    can_stream: bool = False
    can_stream_vocabulary: bool = True
    """This is false if the adapter changes the embeddings or the head, which then stay on the device."""
    generation: GenerationNeeds = NO_GENERATION
    """Replies are generated between steps, in the memory that a step uses."""
    sampled_tokens: int = 0
    """If each step samples its own replies, this many tokens of the longest row are its reply."""

    def choose(self, wanted_tokens: int, multiple_of: int = 1, step_tokens: int = 0) -> MemoryPlan:
        """Return the fastest way to take a step that fits, or else the one that needs the least memory.

        `wanted_tokens` is the best size for a micro-batch, and a smaller one is rounded down to `multiple_of`.
        `step_tokens` is the most that one rank gets in a step.
        """
        wanted = max(self.longest_row, wanted_tokens)
        step_tokens = max(self.longest_row, step_tokens or wanted)
        if self._has_to_stream():
            return self._choose_streaming(wanted, multiple_of, step_tokens)
        gathers_once_per_wave = self._setup.shards > 1 and isinstance(self.footprint, FusedFootprint)
        if gathers_once_per_wave:
            tokens, wave_tokens = self._size_micro_batch_and_wave(wanted, multiple_of, step_tokens)
            return self._choose_policy(tokens, wave_tokens)
        tokens = self._max_tokens(self._policy(if_auto="keep"), wanted)
        if self.memory == "auto":
            # Shrinking the micro-batch is cheaper than recomputing, down to the efficient size.
            efficient = min(wanted, self.footprint.tiling.efficient_tokens)
            tokens = max(tokens, self._max_tokens(self._policy(if_auto="recompute"), efficient))
        return self._choose_policy(self._round_to_examples(tokens, multiple_of), wave_tokens=0)

    def micro_batch_for_groups(self, group_size: int) -> int:
        """Return the best size of a micro-batch of sampled replies. A group that fits computes its prompt only once."""
        usual = self.footprint.tiling.micro_batch_tokens
        if self._setup.dropout:  # No prompt is shared then.
            return usual
        return max(usual, self.longest_row + (group_size - 1) * self.sampled_tokens)

    def for_evaluation(self) -> "Planner":
        """Return the planner for passes without gradients, for which the estimate of `offload` is an upper bound."""
        return replace(self._with_setup(trains=False), memory="offload", budget=replace(self.budget, host_bytes=None))

    def longest_sequence(self) -> int:
        """Return the longest sequence length that fits with any policy and any streaming that are allowed."""
        longest_example = max(_largest(planner._fits_some_policy, MAX_TOKENS) for planner in self._streaming_extremes())
        return longest_example // self.sequences_per_row

    def fits(self) -> bool:
        """Return whether the longest example fits with any policy and any streaming that are allowed."""
        return any(planner._fits_some_policy(self.longest_row) for planner in self._streaming_extremes())

    def host_is_too_small(self, tokens: int, policy: CheckpointPolicy) -> bool:
        """Return whether the policy would offload more for this many tokens than the GPU's host has free."""
        if not policy.offload or self.budget.host_bytes is None:
            return False
        return self.footprint.offloaded_bytes(tokens) > self.budget.host_bytes

    def remedies(self) -> Iterator[str]:
        """Yield settings that would each make the run fit, the least drastic first."""
        yield from self._policy_remedy()
        longest = self.longest_sequence()
        if longest - self.sampled_tokens > 1:
            yield flag("--max-length", longest - self.sampled_tokens)
        prompt_tokens = self.longest_row - self.sampled_tokens
        if self.sampled_tokens and longest > prompt_tokens:
            yield flag("--max-tokens", longest - prompt_tokens)
        yield from self._dtype_remedy()
        yield from self._targets_remedy()
        if not self._setup.quantized and self._with_setup(quantized=True).fits():
            yield flag("--quantize", "nf4")
        if self.stream_weights != "auto" and replace(self, stream_weights="auto").fits():
            yield flag("--stream-weights", "auto")
        if self.stream_weights != "on":  # Sharded weights cannot be streamed.
            yield from replace(self, can_stream=False)._sharding_remedies()

    def _policy_remedy(self) -> Iterator[str]:
        """Yield the fastest checkpointing policy that fits, if the user has fixed another."""
        if self.memory == "auto":
            return
        for name in _CHECKPOINTING_POLICIES:
            if replace(self, memory=name).fits():
                yield flag("--memory", name)
                return

    def _dtype_remedy(self) -> Iterator[str]:
        """Yield 16-bit weights if those fit. A CPU goes on computing in the dtype that it has."""
        if self._setup.weight_size <= 2:
            return
        if self._setup.on_cpu:
            if self._with_setup(weight_size=2).fits():
                yield flag("--weight-dtype", "bfloat16")
        elif self._with_setup(weight_size=2, element_size=2).fits():
            yield flag("--dtype", "bfloat16")

    def _targets_remedy(self) -> Iterator[str]:
        """Yield an adapter on attention alone, if it fits where one on a MoE's experts does not."""
        ranks = self._setup.ranks
        adapts_moe = any(linear.is_parameter and name in ranks for name, linear in self._setup.spec.named_linears())
        attention_ranks = {name: rank for name, rank in ranks.items() if name.rpartition(".")[2] in _ATTENTION_TARGETS}
        if adapts_moe and attention_ranks and self._with_setup(ranks=attention_ranks).fits():
            yield flag("--targets", ",".join(_ATTENTION_TARGETS))

    def _sharding_remedies(self) -> Iterator[str]:
        """Yield the fewest GPUs that fit the run when it is sharded: first as it is, and then quantized."""
        if self._setup.on_cpu:  # A CPU's processes share one memory, so sharding gains them nothing.
            return
        if shards := self._fewest_shards():
            yield f"{flag('--nproc', shards)} {flag('--shard', True)}"
        if not self._setup.quantized and (shards := self._with_setup(quantized=True)._fewest_shards()):
            yield f"{flag('--nproc', shards)} {flag('--shard', True)} {flag('--quantize', 'nf4')}"

    def _fewest_shards(self) -> int | None:
        """Return the fewest shards with which the run fits, or None if it needs no more than it has, or too many."""
        if self.fits():
            return None
        for shards in range(self._setup.shards + 1, MAX_SHARDS + 1):
            if self._with_setup(shards=shards).fits():
                return shards
        return None

    def _streaming_extremes(self) -> list["Planner"]:
        """Return the planners with no layer streamed and with every layer streamed, as far as each is allowed."""
        if not self.can_stream or self.stream_weights == "off":
            return [self]
        all_streamed = self._with_streamed_layers(len(self._setup.layers))
        return [all_streamed] if self.stream_weights == "on" else [self, all_streamed]

    def _has_to_stream(self) -> bool:
        if not self.can_stream or self.stream_weights == "off":
            return False
        if self.stream_weights == "on":
            return True
        resident, all_streamed = self._streaming_extremes()
        # A model of very few layers is smaller than the buffers that would stream it.
        streaming_saves_memory = all_streamed._step_budget > resident._step_budget
        return streaming_saves_memory and not resident._fits_some_policy(self.longest_row)

    def _choose_streaming(self, wanted: int, multiple_of: int, step_tokens: int) -> MemoryPlan:
        """Size the wave and the micro-batch with every layer streamed, and give the memory that is left to layers."""
        layers = len(self._setup.layers)
        all_streamed = self._with_streamed_layers(layers)
        tokens, wave_tokens = all_streamed._size_micro_batch_and_wave(wanted, multiple_of, step_tokens)

        def fits_with_resident(count: int) -> bool:
            planner = self._with_streamed_layers(layers - count)
            # Each step of generation reads every streamed layer, so a large batch is worth more than resident layers.
            # That does not hold for a run that generates only to validate.
            generates_seldom = self.footprint.setup.trains and not self.sampled_tokens
            has_room_to_generate = generates_seldom or self.generation.wanted_bytes <= planner._step_budget
            return has_room_to_generate and planner._fits_some_policy(tokens, wave_tokens)

        resident_layers = _largest(fits_with_resident, layers - 1) if self.stream_weights == "auto" else 0
        return self._with_streamed_layers(layers - resident_layers)._choose_policy(tokens, wave_tokens)

    def _size_micro_batch_and_wave(self, wanted: int, multiple_of: int, step_tokens: int) -> tuple[int, int]:
        """Return the tokens in a micro-batch and in a wave.

        Memory is spent first on an efficient micro-batch, then on the wave, and then on a larger micro-batch.
        """

        def most_tokens(fits: Callable[[int], bool], limit: int) -> int:
            return self._round_to_examples(_largest(fits, limit), multiple_of)

        wanted = min(wanted, step_tokens)
        efficient = most_tokens(self._fits_some_policy, min(wanted, self.footprint.tiling.efficient_tokens))
        wave = most_tokens(lambda tokens: self._fits_some_policy(efficient, wave_tokens=tokens), step_tokens)
        micro_batch = most_tokens(lambda tokens: self._fits_some_policy(tokens, wave_tokens=wave), min(wanted, wave))
        if wave < step_tokens:  # Each wave but the last is made of whole micro-batches.
            wave -= wave % micro_batch
        return micro_batch, wave

    def _round_to_examples(self, tokens: int, multiple_of: int) -> int:
        """Round a number of tokens down to a multiple, but not below the longest example."""
        return max(self.longest_row, tokens - tokens % multiple_of)

    def _choose_policy(self, tokens: int, wave_tokens: int) -> MemoryPlan:
        """Complete a choice of sizes with the fastest policy that fits, or with the one that the user has fixed."""
        if self.memory == "auto":
            policy = self.footprint.fastest_policy(tokens, self._step_budget, wave_tokens)
        else:
            policy = CheckpointPolicy.of(self.memory, len(self._setup.layers))
        return MemoryPlan(self.footprint, policy, tokens, wave_tokens, self._fits(tokens, policy, wave_tokens))

    @property
    def _setup(self) -> Setup:
        return self.footprint.setup

    @property
    def _step_budget(self) -> int:
        return self.budget.for_step(self._setup)

    def _fits(self, tokens: int, policy: CheckpointPolicy, wave_tokens: int = 0) -> bool:
        needed = max(self.footprint.step_bytes(tokens, policy, wave_tokens), self.generation.least_bytes)
        fits_device = needed <= self._step_budget
        return fits_device and not self.host_is_too_small(max(tokens, wave_tokens), policy)

    def _fits_some_policy(self, tokens: int, wave_tokens: int = 0) -> bool:
        """Return whether these sizes fit with the policy that the user has fixed, or under auto with any policy."""
        return any(self._fits(tokens, self._policy(if_auto=name), wave_tokens) for name in _CHECKPOINTING_POLICIES)

    def _max_tokens(self, policy: CheckpointPolicy, limit: int) -> int:
        return _largest(lambda tokens: self._fits(tokens, policy), limit)

    def _policy(self, if_auto: MemoryPolicy) -> CheckpointPolicy:
        """Return the policy that the user has fixed, or else the one named `if_auto`."""
        name = if_auto if self.memory == "auto" else self.memory
        return CheckpointPolicy.of(name, len(self._setup.layers))

    def _with_streamed_layers(self, count: int) -> "Planner":
        return self._with_setup(streamed_layers=count, streams_vocabulary=self.can_stream_vocabulary)

    def _with_setup(self, **changes: Any) -> "Planner":
        """Return a planner for the same run with these fields of its `Setup` changed."""
        setup = replace(self._setup, **changes)
        return replace(self, footprint=replace(self.footprint, setup=setup))


def _largest(holds: Callable[[int], bool], limit: int) -> int:
    """Return the largest number from 1 to `limit` for which a condition holds, or 0 if there is none.

    The condition must hold up to some number, and fail for every number above it.
    """
    # The index of the first number that fails is the count of those that hold.
    return bisect_left(range(1, limit + 1), True, key=lambda number: not holds(number))
