"""Estimates the memory of generation, and divides a budget between the KV cache and a step's workspace."""

import math
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lora_ops.architectures.spec import AttentionSpec, MoeSpec, RecurrentSpec
from lora_ops.memory.autograd import recurrent_module_width
from lora_ops.memory.setup import FLOAT32, Setup
from lora_ops.memory.tiling import PACKED_RANK_MULTIPLE, round_up, tiling_for

MAX_ROWS = {"cpu": 64, "cuda": 256}
"""A batch has at most this many requests. More would be no faster, and would only make the KV cache larger."""
STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
MIN_STEP_TOKENS = 16
MAX_RECORDING_BYTES = 128 * 2**20
"""A CPU's recording of a decoding step holds all of its activations. A larger step would gain little from a replay."""
SAVED_STATES = 8
"""A model with recurrent layers keeps their state after this many prefixes, for other requests to start from."""
LOGITS_COPIES = 8
"""Sampling with top-p holds this many tensors of the logits' size at once."""


class GenerationLimits(NamedTuple):
    """Limits the size of a generator's steps and of its cache."""

    max_rows: int
    step_tokens: int
    cache_tokens: int
    saved_states: int

    def halved(self) -> "GenerationLimits":
        """Return the limits for steps of half the size, as far as they can be smaller."""
        step_tokens = max(MIN_STEP_TOKENS, self.step_tokens // 2)
        return self._replace(max_rows=max(1, self.max_rows // 2), step_tokens=step_tokens)


class GenerationNeeds(NamedTuple):
    """Says how much memory generation needs beside the model."""

    least_bytes: int
    """With this much, it can answer the longest prompt on its own."""
    wanted_bytes: int
    """With this much, it runs at its full speed."""


NO_GENERATION = GenerationNeeds(least_bytes=0, wanted_bytes=0)


@dataclass(frozen=True)
class GenerationFootprint:
    """Estimates what a generator holds beside the model's weights."""

    setup: Setup
    slot_bytes: int
    """One token's keys and values take this much in all the layers together."""
    state_bytes: int
    """One sequence's recurrent state takes this much."""

    @classmethod
    def of(cls, setup: Setup) -> "GenerationFootprint":
        """Return the footprint of a model that is not loaded yet. A sliding window's layer keeps all its keys too."""
        bodies = [body for layer in setup.spec.layers for body in layer.bodies]
        kv_values = sum(2 * body.kv_width for body in bodies if isinstance(body, AttentionSpec) and not body.reuses_kv)
        states = [body for body in bodies if isinstance(body, RecurrentSpec)]
        state_bytes = sum(state.state_values for state in states) * max(FLOAT32, setup.element_size)
        return cls(setup, kv_values * setup.element_size, state_bytes)

    @property
    def max_recorded_rows(self) -> int:
        """Return the most rows with which a decoding step on a CPU is recorded and replayed."""
        return MAX_RECORDING_BYTES // self._recorded_bytes_per_row

    def step_bytes(self, tokens: int, rows: int) -> int:
        """Return a bound on the workspace of a step that computes `tokens` tokens and chooses `rows` new ones."""
        logits_bytes = rows * LOGITS_COPIES * self.setup.spec.vocab_size * FLOAT32
        in_layers = tokens * self._bytes_per_token + self._scores_bytes(tokens) + self._expert_rows_bytes(tokens)
        return in_layers + logits_bytes + self._dense_copy_bytes

    def needs(self, longest_sequence: int, requests: int) -> GenerationNeeds:
        """Return the memory for so many requests, whose prompts and replies together have at most the given length."""
        full = self._full_limits
        rows = min(requests, full.max_rows)
        least = GenerationLimits(1, MIN_STEP_TOKENS, longest_sequence, full.saved_states)
        wanted = full._replace(max_rows=rows, cache_tokens=rows * longest_sequence)
        return GenerationNeeds(self._total_bytes(least), self._total_bytes(wanted))

    def limits_within(self, memory_bytes: int) -> GenerationLimits:
        """Return the largest steps that take at most half of the spare memory, and give the rest to the KV cache."""
        smallest = self._full_limits._replace(max_rows=1, step_tokens=MIN_STEP_TOKENS)
        allowed = (memory_bytes + self._total_bytes(smallest)) // 2
        limits = self._full_limits
        while self._total_bytes(limits) > allowed and limits != smallest:
            limits = limits.halved()
        if not self.slot_bytes:
            return limits._replace(cache_tokens=sys.maxsize)
        cache_bytes = max(0, memory_bytes - self._total_bytes(limits))
        return limits._replace(cache_tokens=cache_bytes // self._bytes_per_cached_token)

    def with_smaller_steps(self, limits: GenerationLimits) -> GenerationLimits:
        """Return the limits for steps of half the size, with the memory that this saves given to the KV cache."""
        halved = limits.halved()
        saved_bytes = self._total_bytes(limits) - self._total_bytes(halved)
        return halved._replace(cache_tokens=limits.cache_tokens + math.ceil(saved_bytes / self._bytes_per_cached_token))

    def _total_bytes(self, limits: GenerationLimits) -> int:
        # A step holds each running request's state about three times: as it was, stacked, and updated.
        states = limits.saved_states + 3 * limits.max_rows
        between_steps = self._packed_adapter_bytes + states * self.state_bytes
        if self.setup.native:
            between_steps += min(limits.max_rows, self.max_recorded_rows) * self._recorded_bytes_per_row
        cache_bytes = limits.cache_tokens * self._bytes_per_cached_token
        return between_steps + cache_bytes + self.step_bytes(limits.step_tokens, limits.max_rows)

    def _expert_rows_bytes(self, tokens: int) -> int:
        """Return what a MoE holds for one section of its rows, beyond the one row that is counted for each token."""
        spec = self.setup.spec
        section_rows = tiling_for(self.setup.device).expert_rows
        sizes = [
            max(0, min(tokens * moe.top_k, section_rows) - tokens) * (spec.hidden_size + 3 * moe.down.in_features)
            for moe in spec.bodies
            if isinstance(moe, MoeSpec)
        ]
        return max(sizes, default=0) * self.setup.element_size

    def _scores_bytes(self, tokens: int) -> int:
        """Return the size of a prompt's attention mask, or of three copies of its scores where those are stored."""
        spec = self.setup.spec
        heads = max((body.heads for body in spec.bodies if isinstance(body, AttentionSpec)), default=0)
        most = tiling_for(self.setup.device).prefill_scores
        scores = min(most, tokens * heads * (spec.max_positions or most))
        return scores * FLOAT32 * (3 if spec.needs_eager_attention else 2)

    @cached_property
    def _packed_adapter_bytes(self) -> int:
        """Return the size of the generator's copy of the adapter. Without the native kernel, its B has zeros too."""
        setup = self.setup
        ranks = [(linear, setup.ranks.get(name, 0)) for name, linear in setup.spec.named_linears()]
        parameters = sum(linear.lora_parameters(round_up(rank, PACKED_RANK_MULTIPLE)) for linear, rank in ranks)
        return parameters * (FLOAT32 if setup.native else 2 * setup.element_size)

    @property
    def _full_limits(self) -> GenerationLimits:
        device = "cpu" if self.setup.on_cpu else "cuda"
        return GenerationLimits(MAX_ROWS[device], STEP_TOKENS[device], cache_tokens=0, saved_states=SAVED_STATES)

    @property
    def _recorded_bytes_per_row(self) -> int:
        return sum(len(layer.sublayers) for layer in self.setup.spec.layers) * self._bytes_per_token

    @property
    def _bytes_per_cached_token(self) -> int:
        """Return a slot's size, and one layer's part again, which is copied to grow the cache or to attend to it."""
        return self.slot_bytes + self.slot_bytes // len(self.setup.spec.layers)

    @cached_property
    def _bytes_per_token(self) -> int:
        """Return the most that a step holds for one token: the residual stream, and twice a sublayer's projections."""
        spec = self.setup.spec
        widths = [
            sum(linear.out_features for linear in sublayer.linears)
            for layer in spec.layer_kinds
            for sublayer in layer.sublayers
        ]
        module_widths = [recurrent_module_width(body) for body in spec.bodies if isinstance(body, RecurrentSpec)]
        per_layer_inputs = 3 * spec.per_layer_projection.out_features if spec.per_layer_projection else 0
        return FLOAT32 * (4 * spec.hidden_size + per_layer_inputs + max([2 * max(widths), *module_widths]))

    @cached_property
    def _dense_copy_bytes(self) -> int:
        """Return the size of a sublayer's weights in the compute dtype, where those have to be converted."""
        sublayers = [sublayer for layer in self.setup.spec.layer_kinds for sublayer in layer.sublayers]
        return max(sum(map(self.setup.dense_copy_bytes, sublayer.linears)) for sublayer in sublayers)


def generation_needs(setup: Setup, longest_sequence: int, requests: int, is_fused: bool) -> GenerationNeeds:
    """Return the memory in which a model that is not loaded yet can generate so many replies."""
    footprint = GenerationFootprint.of(setup)
    if not is_fused:  # transformers' forward pass is given a copy of the keys and values.
        footprint = replace(footprint, slot_bytes=2 * footprint.slot_bytes)
    return footprint.needs(min(longest_sequence, setup.spec.max_positions or longest_sequence), requests)
