"""Each Triton kernel on a GPU, at Llama-8B's widths and a few tile sizes, beside its reference and the bandwidth."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.timing import DEVICE, machine, seconds
from lora_ops.kernels import trials
from lora_ops.kernels.interface import REFERENCE, Kernels, triton_kernels
from lora_ops.kernels.selection import select_kernels
from lora_ops.kernels.trials import Case
from lora_ops.kernels.triton import cross_entropy, glu, lora, rope

LLAMA_8B = Case(tokens=4096, inputs=4096, outputs=14336, heads=32, kv_heads=8, head_dim=128)
TINY = Case(tokens=12, inputs=16, outputs=24, heads=2, kv_heads=1, head_dim=8)
OTHER_TILES = {
    "lora": (lora, "TILE", [lora.Tile(64, 64), lora.Tile(32, 128), lora.Tile(64, 128)]),
    "glu": (glu, "COLUMN_TILE", [512, 1024]),
    "rope": (rope, "ROW_TILE", [8, 32]),
    "cross_entropy": (cross_entropy, "COLUMN_TILE", [1024, 4096]),
}
Trial = Callable[[Kernels, trials.Draw, Case], object]


class Row(NamedTuple):
    """Forward and backward together, with the copies that a trial makes."""

    kernel: str
    tile: str
    ms: float | None
    reference_ms: float
    share_of_bandwidth: float | None
    """None for attention, which is bound by arithmetic."""
    error: str | None = None


def least_traffic(run: Callable[[Kernels], object]) -> int:
    """The bytes of every kernel's arguments and results, each moved once."""
    total = 0

    def counting(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object) -> object:
            nonlocal total
            result = kernel(*arguments)
            total += sum(each.nbytes for each in tree_leaves((arguments, result)) if isinstance(each, torch.Tensor))
            return result

        return call

    run(REFERENCE.wrapped(counting))
    return total


def bandwidth() -> float:
    source, target = (torch.empty(2**28 if DEVICE.type == "cuda" else 2**20, device=DEVICE) for _ in range(2))
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source), repeats=5) for _ in range(2))


def measure(case: Case, dtype: torch.dtype) -> Iterator[Row]:
    """Every kernel at its own tile size first, in case time runs out. One that fails costs only its own row."""
    on_gpu, rate = DEVICE.type == "cuda", bandwidth()
    ours = triton_kernels() if on_gpu else select_kernels("triton", DEVICE, dtype).kernels
    draw = cache(lambda *shape: torch.randn(shape, dtype=dtype, device=DEVICE))

    def row(name: str, trial: Trial, sizes: Case, tile: object = None) -> Row:
        def milliseconds(kernels: Kernels) -> float:
            trial(kernels, draw, sizes)
            return round(1000 * seconds(lambda: trial(kernels, draw, sizes), repeats=10 if on_gpu else 1), 3)

        reference, label = milliseconds(REFERENCE), "default" if tile is None else str(tile)
        try:
            with nullcontext() if tile is None else patch.object(*OTHER_TILES[name][:2], tile):
                taken = milliseconds(ours)
        except Exception as error:  # noqa: BLE001 - compilers raise all kinds
            return Row(name, label, None, reference, None, f"{type(error).__name__}: {error}"[:200])
        share = 1000 * least_traffic(lambda kernels: trial(kernels, draw, sizes)) / rate / taken
        return Row(name, label, taken, reference, None if trial is trials.attention else round(share, 3))

    yield from (row(trial.__name__, trial, case) for trial in trials.TRIALS)
    yield row("attention, shared prefix", trials.attention, replace(case, shared=case.tokens // 4))
    yield row("lora, dropout", trials.lora, replace(case, dropout=0.1))
    yield row("lora, rank 64", trials.lora, replace(case, rank=64))
    for name, (_, _, tiles) in OTHER_TILES.items():
        yield from (row(name, getattr(trials, name), case, tile) for tile in tiles)


if __name__ == "__main__":
    if DEVICE.type != "cuda":
        sys.exit("This benchmark needs a GPU: the interpreter's times mean nothing.")
    print(f"{machine()}; a large copy moves {bandwidth() / 1e9:,.0f} GB/s")
    for each in measure(LLAMA_8B, torch.bfloat16):
        print(each, flush=True)
