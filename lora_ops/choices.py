"""The named choices that commands and the Python API share."""

from typing import Literal

Backend = Literal["auto", "triton", "torch"]
MemoryPolicy = Literal["auto", "keep", "recompute"]
DType = Literal["auto", "float32", "bfloat16", "float16"]

FUSED_ARCHITECTURES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
"""The `model_type`s whose layers have a hand-derived backward."""
