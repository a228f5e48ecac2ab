"""Chooses which tokens each step computes, as requests join and leave the batch.

Requests are served in the order of their arrival. A running request computes its newest token, and what is left of the
step goes to prompts, in chunks if they are long. A request starts only when the KV cache has room for its prompt. If
the replies then outgrow the cache, the youngest request is preempted: it gives up its slots, and later computes again
whichever of its tokens have been evicted meanwhile.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lora_ops.architectures.spec import ModelSpec
from lora_ops.inference.prefix_cache import Node, PrefixCache
from lora_ops.inference.runner import AdapterName, Chunk, Runner, State
from lora_ops.memory.generation import GenerationLimits
from lora_ops.memory.tiling import MIN_SHARED_TOKENS, shared_length

HEADROOM_TOKENS = 16
"""A request starts only if each running one could still grow by this much, which keeps preemption rare."""


@dataclass(eq=False)
class GrowingSequence:
    """Holds one request's tokens, and how far the model has got with them."""

    token_ids: list[int]
    """These are the prompt and then the reply so far."""
    prompt_length: int
    adapter: AdapterName
    logits_from: int
    """Logits are still wanted after the tokens from this position on. That is the last, unless the prompt is scored."""
    whole_images: list[slice] = field(default_factory=list)
    """These stretches of the prompt attend in both directions, so no chunk may stop within one."""
    rope_axes: NDArray[np.int64] | None = None
    """Under M-RoPE, a prompt with an image has its tokens' positions here, (3, prompt_length)."""
    root: Node | None = None
    path: list[Node] = field(default_factory=list)
    """There is a node for each token that has been computed. A sequence is waiting as long as it has none."""
    slots: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    """This begins with the slots of `path`, and has room for more."""
    state: State = field(default_factory=dict)
    branch_points: set[int] = field(default_factory=set)
    """Other sequences leave this one after so many tokens, so a recurrent state is saved there."""
    cached_tokens: int = 0
    """This many of the prompt's tokens were found in the cache."""

    @property
    def remaining(self) -> int:
        """Return the number of tokens that must be computed before the next one can be chosen."""
        return len(self.token_ids) - len(self.path)

    def allowed_stop(self, stop: int) -> int:
        """Return the first length from `stop` on at which a chunk may end."""
        return next((image.stop for image in self.whole_images if image.start < stop < image.stop), stop)

    def rope_axes_of(self, start: int, stop: int) -> NDArray[np.int64] | None:
        """Return some tokens' positions under M-RoPE, (3, tokens). The reply's go on from the prompt's last."""
        if self.rope_axes is None:
            return None
        places = np.arange(start, stop)
        in_prompt = np.minimum(places, self.prompt_length - 1)
        axes: NDArray[np.int64] = self.rope_axes[:, in_prompt] + (places - in_prompt)
        return axes


class Scheduler:
    """Holds the unfinished sequences, and turns them into the chunks of one step after another."""

    def __init__(self, runner: Runner, spec: ModelSpec, limits: GenerationLimits, cache: PrefixCache) -> None:
        self.limits = limits
        self.cache = cache
        self.running: list[GrowingSequence] = []
        self.waiting: list[GrowingSequence] = []
        self._spec = spec
        self._is_recurrent = runner.state_bytes > 0
        self._takes_one_sequence = runner.takes_one_sequence
        self._computing: set[Node] = set()
        """The step that is being scheduled fills these nodes, so no other sequence can read them yet."""

    def schedule(self) -> list[tuple[GrowingSequence, Chunk]]:
        """Return the next step's chunks, with their sequences. There are none if the oldest sequence cannot fit."""
        self._computing.clear()
        scheduled = []
        tokens_left = self.limits.step_tokens
        for sequence in list(self.running):
            if tokens_left > 0 and sequence in self.running and (chunk := self._continue(sequence, tokens_left)):
                scheduled.append((sequence, chunk))
                tokens_left -= self._cost(chunk)

        max_rows = 1 if self._takes_one_sequence else self.limits.max_rows
        index = 0
        while index < min(len(self.waiting), max_rows) and tokens_left > 0 and len(self.running) < max_rows:
            sequence = self.waiting[index]
            cached = self._cached_prefix(sequence)
            if cached is None:
                index += 1
                continue
            if not self._has_room_to_start(sequence, cached):
                break
            self._start(index, cached)
            chunk = self._next_chunk(sequence, tokens_left)
            scheduled.append((sequence, chunk))
            tokens_left -= self._cost(chunk)
        return scheduled

    def note_computed(self, sequence: GrowingSequence) -> None:
        """Note that a sequence's latest chunk is done. Save its recurrent state if another sequence leaves there."""
        sequence.logits_from = max(sequence.logits_from, len(sequence.path))
        if len(sequence.path) in sequence.branch_points:
            self.cache.save_state(sequence.path[-1], sequence.state)

    def remove(self, sequence: GrowingSequence) -> None:
        """Take out a sequence that has ended. Its tokens stay in the cache for the conversation's next turn."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            return
        if self._is_recurrent:
            self.cache.save_state(sequence.path[-1], sequence.state)
        self.running.remove(sequence)
        self._release(sequence)

    def restart(self) -> None:
        """Forget the whole cache after a step has failed, since that step's slots and states are only half written."""
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        self.cache.clear()

    def _continue(self, sequence: GrowingSequence, tokens_left: int) -> Chunk | None:
        """Return the next chunk of a running sequence, or None if the sequence has to wait."""
        if not self._takes_one_sequence and sequence.root is not self._root_for(sequence):
            self._preempt(sequence)  # LongRoPE has switched to its long frequencies, which changes every key.
            return None
        start = len(sequence.path)
        while self.cache.room < sequence.allowed_stop(start + min(sequence.remaining, tokens_left)) - start:
            youngest = self.running[-1]
            self._preempt(youngest)
            if youngest is sequence:
                return None
        return self._next_chunk(sequence, tokens_left)

    def _cached_prefix(self, sequence: GrowingSequence) -> list[Node] | None:
        """Return the cached start of a waiting sequence, or None if it should wait for what this step computes."""
        if self._takes_one_sequence:
            return []
        # The cache holds no logits, so the tokens that must give some are always computed.
        cached = self.cache.match(self._root_for(sequence), sequence.token_ids[: sequence.logits_from])
        return cached if self._computing.isdisjoint(cached) else None

    def _has_room_to_start(self, sequence: GrowingSequence, cached: list[Node]) -> bool:
        already_held = sum(node.holders > 0 for node in cached)
        promised = sum(other.remaining + HEADROOM_TOKENS for other in self.running)
        return len(sequence.token_ids) - already_held + promised <= self.cache.room

    def _start(self, index: int, cached: list[Node]) -> None:
        """Start the waiting sequence at `index`, which then holds as much of the cached prefix as it can use."""
        sequence = self.waiting.pop(index)
        self.running.append(sequence)
        sequence.root = self._root_for(sequence)
        if self._is_recurrent:
            # The next request may be another sample of the same prompt, or have the same system prompt.
            shared_lengths = {len(cached)}
            if index < len(self.waiting):
                following = self.waiting[index]
                shared_lengths.add(shared_length(np.array(sequence.token_ids), np.array(following.token_ids)))
            sequence.branch_points = {length for length in shared_lengths if length >= MIN_SHARED_TOKENS}
            while cached and not self.cache.has_state(cached[-1]):
                cached.pop()
            if cached:
                sequence.state = self.cache.state_after(cached[-1])
        self._hold_next(sequence, len(cached))
        if len(sequence.token_ids) == sequence.prompt_length:
            sequence.cached_tokens = len(cached)

    def _next_chunk(self, sequence: GrowingSequence, tokens_left: int) -> Chunk:
        start = len(sequence.path)
        stop = len(sequence.token_ids)
        logits_start = max(start, sequence.logits_from)
        if not self._takes_one_sequence:
            stop = min(stop, start + tokens_left, *(point for point in sequence.branch_points if point > start))
            stop = min(stop, logits_start + max(1, tokens_left // self._tokens_per_row))
            stop = sequence.allowed_stop(stop)
        self._computing.update(self._hold_next(sequence, stop - start))
        return Chunk(
            adapter=sequence.adapter,
            token_ids=sequence.token_ids[start:stop],
            slots=sequence.slots[:stop],
            state=sequence.state,
            rope_length=self._rope_length(sequence),
            rope_axes=sequence.rope_axes_of(start, stop),
            logit_count=max(0, stop - logits_start),
        )

    def _cost(self, chunk: Chunk) -> int:
        """Return how many of a step's tokens a chunk uses up. A scored token counts as a whole row, for its logits."""
        further_logits = max(0, chunk.logit_count - 1)
        return len(chunk.token_ids) + further_logits * self._tokens_per_row

    @property
    def _tokens_per_row(self) -> int:
        return max(1, self.limits.step_tokens // self.limits.max_rows)

    def _hold_next(self, sequence: GrowingSequence, count: int) -> list[Node]:
        """Extend a sequence's path by its next `count` tokens, and return their nodes."""
        start = len(sequence.path)
        stop = start + count
        node = sequence.path[-1] if sequence.path else sequence.root
        assert node is not None
        for token_id in sequence.token_ids[start:stop]:
            node = self.cache.hold(node, token_id)
            sequence.path.append(node)
        if len(sequence.slots) < stop:
            sequence.slots = np.resize(sequence.slots, 2 * stop)
        nodes = sequence.path[start:]
        sequence.slots[start:stop] = [node.slot for node in nodes]
        return nodes

    def _preempt(self, sequence: GrowingSequence) -> None:
        self.running.remove(sequence)
        self.waiting.insert(0, sequence)
        self._release(sequence)

    def _release(self, sequence: GrowingSequence) -> None:
        self.cache.release(sequence.path)
        sequence.path = []
        sequence.state = {}

    def _rope_length(self, sequence: GrowingSequence) -> int:
        """Return the length by which RoPE chooses its frequencies.

        As in transformers, dynamic RoPE leaves the keys that it has computed as they are, whereas LongRoPE redoes them.
        """
        return sequence.prompt_length if self._spec.dynamic_rope else len(sequence.token_ids)

    def _root_for(self, sequence: GrowingSequence) -> Node:
        """Return the root under which a sequence's tokens are cached, which its adapter and its RoPE decide."""
        limit = self._spec.long_rope_from
        length = self._rope_length(sequence)
        frequencies: Hashable = "short"
        if limit is not None and length > limit:
            frequencies = length if self._spec.dynamic_rope else "long"
        return self.cache.root((sequence.adapter, frequencies))
