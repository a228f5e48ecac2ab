"""The named choices that commands and the Python API share."""

from typing import Literal

Backend = Literal["auto", "triton", "torch"]
MemoryPolicy = Literal["auto", "keep", "recompute", "offload"]
Policy = Literal["keep", "mixed", "recompute", "offload"]
"""What a `MemoryPolicy` comes to."""
Baseline = Literal["peft", "peft_checkpointing"]
Quantization = Literal["none", "nf4"]
DType = Literal["auto", "float32", "bfloat16", "float16"]

FUSED_ARCHITECTURES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
"""The `model_type`s whose layers have a hand-derived backward."""
