"""The named choices that the commands and the Python API have in common."""

from typing import Literal

Backend = Literal["auto", "triton", "native", "torch"]
BackendName = Literal["torch", "triton", "native"]
"""A `Backend` is one of these once `auto` is resolved."""
EnginePath = Literal["fused", "general", "stock"]
MemoryPolicy = Literal["auto", "keep", "recompute", "offload"]
PolicyName = Literal["keep", "mixed", "recompute", "offload"]
"""A `MemoryPolicy` is one of these once `auto` is resolved. With `mixed`, only some layers are recomputed."""
StreamWeights = Literal["auto", "on", "off"]
Baseline = Literal["peft", "peft_checkpointing"]
Quantization = Literal["none", "nf4"]
DType = Literal["auto", "float32", "bfloat16", "float16"]
Dashboard = Literal["tensorboard", "wandb"]
Thinking = Literal["auto", "on", "off"]
FixedDataObjective = Literal["sft", "dpo", "orpo", "simpo"]
"""These objectives learn from the data's own replies, and so have a loss that `eval` can measure."""
ObjectiveName = Literal[FixedDataObjective, "grpo", "distill"]
"""Each name has a module in `objectives/`."""
ObjectiveChoice = Literal["auto", ObjectiveName]
MetricName = Literal["exact_match", "last_number", "bleu", "chrf", "rouge_l", "valid_json", "tool_call"]
GgufType = Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m"]
CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
"""llama.cpp's converters write these types directly. The other types also need its llama-quantize."""
