"""Implements `Model` for all the ranks of a run, by data parallelism.

Rank 0 runs the loop, the optimizer and every write. For each step it broadcasts the examples and the adapter. Every
rank computes the gradient of its part of the examples, and those are summed on rank 0. That is the traffic of one
all-reduce, and the other ranks need no data file, no optimizer state and no shared disk.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lora_ops.data.examples import Example, TokenSequence
from lora_ops.engine.frozen import is_sharded
from lora_ops.engine.weights.sharded import ShardedWeights
from lora_ops.failures import is_out_of_memory
from lora_ops.inference.generator import Completion
from lora_ops.inference.sampling import Sampling
from lora_ops.model.batching import Wave, longest_first
from lora_ops.model.interface import OnProgress
from lora_ops.model.local import in_given_order
from lora_ops.model.recovery import retrying, save_evaluation_memory, save_training_memory
from lora_ops.model.replica import Replica, sum_metrics
from lora_ops.objectives.interface import Metrics, Objective, Totals
from lora_ops.objectives.sft import Sft
from lora_ops.training.distributed.group import all_gather, broadcast, highest
from mlkit_core.errors import MlkitError

WAVES_PER_COMMAND = 8

T = TypeVar("T")
_Replies = list[tuple[int, Completion]]
"""Each reply comes with the index of its request."""

_FILLER = Example("filler", (TokenSequence(np.zeros(2, dtype=np.int32), np.array([False, True])),))
"""A rank runs this, and ignores the result, so as to take part in the gathers of other ranks' waves."""


class _LogProbsCommand(NamedTuple):
    examples: Sequence[Example]
    temperature: float


class _GenerateCommand(NamedTuple):
    requests: Sequence[tuple[Sequence[int], Sampling]]


class _ForwardBackwardCommand(NamedTuple):
    examples: Sequence[Example]
    objective: Objective
    loss_scale: float
    seed: int


class _PeerOutOfMemory(MemoryError):
    """Another rank has run out of memory, so this one gives up its pass too."""


class MultiRankModel:
    """Rank 0 calls the methods of `Model`, while every other rank waits in `follow`.

    If any rank runs out of memory, all of them make the same change and do the work again.
    """

    def __init__(self, replica: Replica, warn: Callable[[str], None]) -> None:
        self.replica = replica
        self._warn = warn
        self._adapter = [parameter for parameter in replica.module.parameters() if parameter.requires_grad]
        self._highest_peak = 0
        self._is_sharded = any(map(is_sharded, replica.module.modules()))
        # On the general path FSDP gathers from its own hooks, where a rank cannot be told that another has given up.
        self._can_retry = not self._is_sharded or replica.engine.report.path == "fused"
        if isinstance(replica.engine.weights, ShardedWeights):
            replica.engine.weights.before_gather = _require_no_peer_failed

    def log_probs(
        self, examples: Sequence[Example], on_progress: OnProgress | None = None, *, temperature: float = 1.0
    ) -> list[Tensor]:
        """`on_progress` is called between commands, while the other ranks wait, so it may raise to stop the work."""
        parts = self._in_parts(examples) if on_progress else [examples]
        log_probs = []
        for done, part in enumerate(parts, start=1):
            command = _LogProbsCommand(part, temperature)
            broadcast(command)
            log_probs += self._log_probs(command)
            if on_progress:
                on_progress(done, len(parts))
        return log_probs

    def forward_backward(
        self, examples: Sequence[Example], objective: Objective, *, loss_scale: float = 1.0, seed: int = 0
    ) -> Metrics:
        command = _ForwardBackwardCommand(examples, objective, loss_scale, seed)
        broadcast(command)
        return self._forward_backward(command)

    def generate(
        self, requests: Iterable[tuple[Sequence[int], Sampling]], before_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Completion]]:
        """Generate on every rank. Each needs whole weights for that, so a sharded run refuses to generate at all."""
        command = _GenerateCommand(list(requests))
        broadcast(command)
        outcomes = self._generate(command, before_step)
        for outcome in outcomes:
            if isinstance(outcome, MlkitError):
                raise outcome
        return chain.from_iterable(outcome for outcome in outcomes if isinstance(outcome, list))

    def peak_bytes(self, optimizer_bytes: int = 0) -> int:
        return max(self._highest_peak, self.replica.peak_bytes(optimizer_bytes))

    def follow(self) -> None:
        """Do this rank's part of each command from rank 0, until it calls `dismiss_followers`."""
        while (command := broadcast()) is not None:
            if isinstance(command, _LogProbsCommand):
                self._log_probs(command)
            elif isinstance(command, _GenerateCommand):
                self._generate(command, before_step=lambda: None)
            else:
                self._forward_backward(command)

    def _generate(self, command: _GenerateCommand, before_step: Callable[[], None]) -> list[_Replies | MlkitError]:
        """Return each rank's replies, or the error that ended them. Even a rank that fails must join the gather."""
        # A rank gets consecutive requests, since those may share a prompt.
        count = len(command.requests)
        start = count * dist.get_rank() // dist.get_world_size()
        stop = count * (dist.get_rank() + 1) // dist.get_world_size()

        def work() -> _Replies | MlkitError:
            try:
                replies = self.replica.generator(self._warn).complete(command.requests[start:stop], before_step)
                return [(start + index, completion) for index, completion in replies]
            except MlkitError as error:
                return error

        # The generator makes its own changes to save memory.
        return self._gather(self._run_on_every_rank(work, save_memory=lambda: None))

    def _in_parts(self, examples: Sequence[Example]) -> list[Sequence[Example]]:
        """Split the examples, in their order, into parts that give each rank a few waves."""
        waves_per_rank = max(map(len, self._waves_by_rank(examples)))
        size = math.ceil(len(examples) / math.ceil(waves_per_rank / WAVES_PER_COMMAND))
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _log_probs(self, command: _LogProbsCommand) -> list[Tensor]:
        examples = command.examples

        def work() -> list[Tensor]:
            waves, fillers = self._own_waves(examples)
            log_probs = self.replica.log_probs(waves, temperature=command.temperature)
            self.replica.log_probs(fillers)
            return log_probs

        def save_memory() -> str | None:
            return save_evaluation_memory(self.replica, self._all_waves(examples))

        own = self._run_on_every_rank(work, save_memory)
        # Arrays are sent, because pickling a view of a tensor would copy all of that tensor.
        by_rank = self._gather([tokens.float().numpy() for tokens in own])
        log_probs = [torch.from_numpy(tokens) for tokens in chain.from_iterable(by_rank)]
        return in_given_order(log_probs, examples, list(chain.from_iterable(_deal(examples))))

    def _forward_backward(self, command: _ForwardBackwardCommand) -> Metrics:
        examples = command.examples
        totals = Totals.of(examples)
        seed = command.seed + dist.get_rank()

        def work() -> Metrics:
            waves, fillers = self._own_waves(examples)
            metrics = self.replica.accumulate_gradients(waves, command.objective, totals, command.loss_scale, seed)
            self.replica.accumulate_gradients(fillers, Sft(), totals, loss_scale=0.0, seed=0)
            return metrics

        def save_memory() -> str | None:
            # Each rank has chosen its own policy, and all must make the same change.
            kept_layers = highest(self.replica.engine.policy.latest.kept_layers)
            return save_training_memory(self.replica, self._all_waves(examples), kept_layers)

        own = self._run_on_every_rank(work, save_memory)
        self._sum_gradients_on_rank_0()
        return sum_metrics(self._gather(own))

    def _run_on_every_rank(self, work: Callable[[], T], save_memory: Callable[[], str | None]) -> T:
        """Give every rank the adapter of rank 0, and do `work` until no rank runs out of memory."""
        weights = [parameter.data for parameter in self._adapter]
        _as_one_tensor(weights, lambda flat: dist.broadcast(flat, src=0))

        def work_together() -> T:
            with self._failing_together():
                return work()

        if not self._can_retry:
            return work_together()
        return retrying(work_together, save_memory, self.replica.hardware.device, self._warn)

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Make every rank raise if any rank runs out of memory within the block."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            is_own_failure = is_out_of_memory(error) and not isinstance(error, _PeerOutOfMemory)
            if is_own_failure and self._can_retry:
                _has_any_rank_failed(has_failed=True)
            raise
        _require_no_peer_failed()

    def _waves_by_rank(self, examples: Sequence[Example]) -> list[list[Wave]]:
        return [self.replica.batcher.split(examples[index] for index in indices) for indices in _deal(examples)]

    def _all_waves(self, examples: Sequence[Example]) -> list[Wave]:
        return list(chain.from_iterable(self._waves_by_rank(examples)))

    def _own_waves(self, examples: Sequence[Example]) -> tuple[list[Wave], list[Wave]]:
        """Return this rank's waves, and the filler waves that it must run after them."""
        by_rank = self._waves_by_rank(examples)
        own = by_rank[dist.get_rank()]
        if not self._is_sharded:
            return own, []
        # Gathering sharded weights takes every rank, so all must run the same number of waves.
        missing = max(map(len, by_rank)) - len(own)
        filler_wave: Wave = [[_FILLER]]
        return own, [filler_wave] * missing

    def _sum_gradients_on_rank_0(self) -> None:
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._adapter]
        _as_one_tensor(gradients, lambda flat: dist.reduce(flat, dst=0))
        if dist.get_rank() != 0:
            self.replica.module.zero_grad(set_to_none=False)

    def _gather(self, result: T) -> list[T]:
        """Return every rank's result, and take note of the memory that the ranks have used.

        Call this last. It uses gloo, so it fails if a rank died in an earlier collective, whose result is then unused.
        """
        if self.replica.hardware.device.type == "cuda":
            torch.cuda.synchronize()
        policy = self.replica.engine.policy
        reports = all_gather((result, policy.lowest_memory_policy, self.replica.peak_bytes()))
        results, policies, peaks = zip(*reports, strict=True)
        policy.note_completed(policies)
        self._highest_peak = max(peaks)
        return list(results)


def _deal(examples: Sequence[Example]) -> list[list[int]]:
    """Return the indices of each rank's examples. They are dealt out longest first, to give the ranks similar work."""
    order = longest_first(examples)
    ranks = dist.get_world_size()
    return [order[rank::ranks] for rank in range(ranks)]


def _as_one_tensor(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run an in-place collective once on all the tensors, laid end to end."""
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    collective(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))


def _require_no_peer_failed() -> None:
    """Raise if another rank has failed. Every rank asks before each all-gather and after its last wave."""
    if _has_any_rank_failed(has_failed=False):
        raise _PeerOutOfMemory


def _has_any_rank_failed(has_failed: bool) -> bool:
    return highest(int(has_failed)) > 0
