"""Sets up the engine's tests."""

import pytest

from lora_ops.engine import engine, head
from lora_ops.memory.tiling import Tiling


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Make the tiles so small that tiny batches cross their edges."""
    tiling = Tiling(
        mlp_tokens=11,
        expert_rows=19,
        delta_rule_segments=2,
        head_tokens=7,
        head_vocabulary=40,
        micro_batch_tokens=64,
        prefill_scores=64,
    )
    monkeypatch.setattr(engine, "tiling_for", lambda device_type: tiling)
    monkeypatch.setattr(head, "MODULE_HEAD_TOKENS", 5)
