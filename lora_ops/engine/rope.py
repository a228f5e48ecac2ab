"""The RoPE angles of a batch. They come from the model's own rotary module, so every RoPE scaling is its own."""

from typing import Any

import torch
from torch import Tensor

from lora_ops.architectures.spec import AttentionSpec, ModelSpec, RopeSpec
from lora_ops.engine.blocks.interface import RopeTables
from lora_ops.engine.packing import PackedBatch
from lora_ops.kernels.rows import upload


def rope_tables(backbone: Any, spec: ModelSpec, batch: PackedBatch, like: Tensor) -> dict[RopeSpec, RopeTables]:
    """`like` gives the tables' device and dtype."""
    ropes = dict.fromkeys(body.rope for body in spec.bodies if isinstance(body, AttentionSpec) and body.rope)
    tables = {}
    for rope in ropes:
        if spec.long_rope_from is None:
            cos, sin = _angles(backbone, rope, batch.positions, int(batch.last_positions.max()), like)
        else:
            cos, sin = _long_rope_angles(backbone, rope, batch, spec.long_rope_from, like)
        factor = _query_factor(rope, batch.positions, like)
        tables[rope] = RopeTables((cos, sin) if factor is None else (cos * factor, sin * factor), (cos, sin))
    return tables


def _angles(backbone: Any, rope: RopeSpec, positions: Tensor, last_position: int, like: Tensor) -> list[Tensor]:
    """A scaling that depends on the sequence length goes by the highest position that it is shown."""
    shown = upload(torch.cat([positions, torch.tensor([last_position])]), like.device)
    tables = backbone.rotary_emb(
        like, shown.expand(3, 1, -1) if rope.multimodal else shown[None], *filter(None, [rope.layer_type])
    )
    return [table[0, :-1, : rope.dim // 2].contiguous() for table in tables]


def _long_rope_angles(backbone: Any, rope: RopeSpec, batch: PackedBatch, limit: int, like: Tensor) -> list[Tensor]:
    """Each row takes the frequencies for its own length, whichever rows it is batched with."""
    short = _angles(backbone, rope, batch.positions.clamp(max=limit - 1), 0, like)
    long = _angles(backbone, rope, batch.positions, limit, like)
    is_long = upload(batch.last_positions >= limit, like.device)[:, None]
    return [torch.where(is_long, *pair) for pair in zip(long, short, strict=True)]


def _query_factor(rope: RopeSpec, positions: Tensor, like: Tensor) -> Tensor | None:
    if rope.query_scaling is None:
        return None
    beta, period = rope.query_scaling
    return upload(1 + beta * (positions // period).to(like.dtype).log1p(), like.device)[:, None]
