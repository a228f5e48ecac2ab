"""How much is worked on at once: enough to keep the products efficient, and no more."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tiling:
    mlp_tokens: int
    head_tokens: int
    head_vocabulary: int
    micro_batch_tokens: int


CPU_TILING = Tiling(mlp_tokens=512, head_tokens=512, head_vocabulary=2048, micro_batch_tokens=1024)
GPU_TILING = Tiling(mlp_tokens=4096, head_tokens=4096, head_vocabulary=16384, micro_batch_tokens=8192)


def tiling_for(device_type: str) -> Tiling:
    return CPU_TILING if device_type == "cpu" else GPU_TILING
