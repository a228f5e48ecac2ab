"""Times each Triton kernel on a GPU at Llama-8B's widths, with a few tile sizes.

Each time is shown beside that of the reference kernel, and as a fraction of the GPU's memory bandwidth.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.timing import DEVICE, machine, seconds
from lora_ops.kernels import trials
from lora_ops.kernels.interface import REFERENCE, Kernels, triton_kernels
from lora_ops.kernels.selection import select_kernels
from lora_ops.kernels.trials import Case, Draw, Trial
from lora_ops.kernels.triton import cross_entropy, experts, glu, lora, rope

LLAMA_8B = Case(
    tokens=4096, inputs=4096, outputs=14336, heads=32, kv_heads=8, head_dim=128, experts=32, expert_outputs=1536
)
TINY = Case(tokens=12, inputs=16, outputs=24, heads=2, kv_heads=1, head_dim=8, expert_outputs=16, state_dim=4)


class TileSweep(NamedTuple):
    """Names the constant that sets a kernel's tile size, and the other values to try for it."""

    trial: Trial
    module: ModuleType
    constant: str
    values: list[object]


TILE_SWEEPS = (
    TileSweep(trials.lora, lora, "TILE", [lora.Tile(64, 64), lora.Tile(32, 128), lora.Tile(64, 128)]),
    TileSweep(trials.experts, experts, "LARGE_TILE", [experts.Tile(128, 256, 128, 8), experts.Tile(64, 128, 128, 4)]),
    TileSweep(trials.glu, glu, "COLUMN_TILE", [512, 1024]),
    TileSweep(trials.rope, rope, "ROW_TILE", [8, 32]),
    TileSweep(trials.cross_entropy, cross_entropy, "COLUMN_TILE", [1024, 4096]),
)


class KernelTiming(NamedTuple):
    """Holds the time of one trial: its forward and backward kernels together, and the copies that it makes."""

    kernel: str
    tile: str
    ms: float | None
    reference_ms: float
    share_of_bandwidth: float | None
    """This is the fraction of the memory bandwidth reached. It is None for the compute-bound kernels."""
    error: str | None = None


def minimum_bytes_moved(trial: Trial, draw: Draw, case: Case) -> int:
    """Return the bytes that a trial must move, if each kernel reads or writes each of its tensors once."""
    total = 0

    def counting(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object) -> object:
            nonlocal total
            result = kernel(*arguments)
            total += _tensor_bytes(arguments) + _tensor_bytes(result)
            return result

        return call

    trial(REFERENCE.wrapped(counting), draw, case)
    return total


def _tensor_bytes(value: object) -> int:
    """Return the size of a tensor, or of all the tensors in nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_tensor_bytes(item) for item in value)
    return 0


def bandwidth() -> float:
    """Return the bytes that a large copy on the device reads and writes in a second."""
    elements = 2**28 if DEVICE.type == "cuda" else 2**20
    source = torch.empty(elements, device=DEVICE)
    target = torch.empty(elements, device=DEVICE)
    copy_seconds = min(seconds(lambda: target.copy_(source), repeats=5) for _ in range(2))
    return 2 * source.nbytes / copy_seconds


def measure(case: Case, dtype: torch.dtype) -> Iterator[KernelTiming]:
    """Yield the timings, with the default tile sizes first in case time runs out. A failed kernel stops no other."""
    on_gpu = DEVICE.type == "cuda"
    bytes_per_second = bandwidth()
    triton = triton_kernels().with_flash_attention() if on_gpu else select_kernels("triton", DEVICE, dtype).kernels

    @cache
    def draw(*shape: int) -> torch.Tensor:
        """Draw each shape only once, so that drawing is not timed."""
        return torch.randn(shape, dtype=dtype, device=DEVICE)

    def milliseconds(trial: Trial, kernels: Kernels, sizes: Case) -> float:
        trial(kernels, draw, sizes)  # The first call compiles the kernels.
        return round(1000 * seconds(lambda: trial(kernels, draw, sizes), repeats=10 if on_gpu else 1), 3)

    def time_trial(
        name: str, trial: Trial, sizes: Case, tile: str = "default", tile_patch: AbstractContextManager | None = None
    ) -> KernelTiming:
        reference_ms = milliseconds(trial, REFERENCE, sizes)
        try:
            with tile_patch or nullcontext():
                ms = milliseconds(trial, triton, sizes)
        except Exception as error:  # noqa: BLE001 - Compilers raise all kinds of error.
            return KernelTiming(name, tile, None, reference_ms, None, f"{type(error).__name__}: {error}"[:200])
        if trial in (trials.attention, trials.experts, trials.delta_rule):
            return KernelTiming(name, tile, ms, reference_ms, None)
        ideal_ms = 1000 * minimum_bytes_moved(trial, draw, sizes) / bytes_per_second
        return KernelTiming(name, tile, ms, reference_ms, round(ideal_ms / ms, 3))

    for trial in trials.TRIALS:
        yield time_trial(trial.__name__, trial, case)
    yield time_trial("attention, shared prefix", trials.attention, replace(case, shared=case.tokens // 4))
    yield time_trial("attention, softcap", trials.attention, replace(case, cap=50.0))
    yield time_trial("attention, heads of 512", trials.attention, replace(case, heads=case.kv_heads, head_dim=512))
    yield time_trial("experts, NF4", trials.experts, replace(case, quantized=True))
    yield time_trial("lora, dropout", trials.lora, replace(case, dropout=0.1))
    yield time_trial("lora, rank 64", trials.lora, replace(case, rank=64))
    for sweep in TILE_SWEEPS:
        for value in sweep.values:
            tile_patch = patch.object(sweep.module, sweep.constant, value)
            yield time_trial(sweep.trial.__name__, sweep.trial, case, str(value), tile_patch)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    if DEVICE.type != "cuda":
        sys.exit("This benchmark needs a GPU, because times in Triton's interpreter mean nothing.")
    print(f"{machine()}; a large copy moves {bandwidth() / 1e9:,.0f} GB/s")
    for timing in measure(LLAMA_8B, torch.bfloat16):
        print(timing, flush=True)
