"""Sizing micro-batches to the memory."""

from bisect import bisect_right
from typing import Any

from lora_ops.backprop.budget import step_budget
from lora_ops.backprop.patch import engine_of
from lora_ops.planning.tiling import tiling_for
from mlkit_core.errors import Failed
from mlkit_core.units import format_bytes


def preferred_tokens(model: Any) -> int:
    """Only the fused path gains by packing rows, and a model's own forward might let them see each other."""
    return tiling_for(model.device.type).micro_batch_tokens if model.mlkit_report.path == "fused" else 1


def fitting_tokens(model: Any, longest_row: int) -> int:
    """The size for micro-batches: the preferred one if it fits, and less if not. Raises if one row is too much."""
    engine = engine_of(model)
    budget, preferred = step_budget(model, engine.memory_limit), preferred_tokens(model)
    if engine.report.path != "fused" and budget > 0:
        return preferred  # too little is known of these paths' needs to refuse a run
    footprint = engine.footprint(engine.choose_path() if engine.report.path == "fused" else None)
    kept = engine.shape.layers if engine.memory == "keep" else 0
    sizes = range(1, max(preferred, longest_row) + 1)
    fits = bisect_right(sizes, budget, key=lambda tokens: footprint.step_bytes(tokens, kept))
    if fits < longest_row:
        remedies = ["--memory recompute"] * bool(kept) + [f"--max-length {fits}"] * (fits > 1)
        raise Failed(
            "does_not_fit",
            f"The longest row, of {longest_row:,} tokens, needs an estimated "
            f"{format_bytes(footprint.step_bytes(longest_row, kept) - budget)} more memory than "
            f"{'--memory-limit allows' if engine.memory_limit else 'is free'}.",
            f"Use {', '.join([*remedies, 'a lower --rank'])}, or more memory.",
        )
    return min(preferred, fits)
