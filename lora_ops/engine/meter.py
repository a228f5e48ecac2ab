"""Measures tensor memory: what the allocator handed out, not what the process holds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def measuring_peak(device: torch.device) -> Iterator[Peak]:
    """Measure the most tensor memory that the block holds at once, above what was held on entering it."""
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    # The CPU allocator keeps no statistics, but it tells the profiler of every allocation.
    os.environ.setdefault("KINETO_LOG_LEVEL", "100")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch._C._autograd._enable_record_function(False)  # the operators' own events would take a second to collect
        try:
            yield peak
        finally:
            torch._C._autograd._enable_record_function(True)
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak.bytes = max(accumulate((event.nbytes() for event in events), initial=0))


class PeakMeter:
    """The peak of a whole run. Measuring slows a CPU, so there only a pass larger than any before it is measured."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._largest: dict[bool, int] = {}
        self._peak = 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    @contextmanager
    def watching(self, tokens: int) -> Iterator[None]:
        training = torch.is_grad_enabled()
        if self._device.type == "cuda" or tokens <= self._largest.get(training, 0):
            yield
            return
        self._largest[training] = tokens
        with measuring_peak(self._device) as peak:
            yield
        self._peak = max(self._peak, peak.bytes)

    def peak_bytes(self, resident_bytes: int) -> int:
        """`resident_bytes` outlive a pass, and a GPU's own statistics already count them."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return self._peak + resident_bytes
