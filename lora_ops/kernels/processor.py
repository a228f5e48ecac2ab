"""Decides which CPU routines suit this processor. It uses rules and not timed trials, so that runs are reproducible."""

import torch

from lora_ops.kernels import torch_operators

_CAPABILITIES = torch.cpu.get_capabilities()
IS_AMD = "AMD" in _CAPABILITIES.get("cpu_name", "")
_IS_AMD_WITH_AVX512 = IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"

PREFERS_ONEDNN = _IS_AMD_WITH_AVX512 and torch.backends.mkldnn.is_available() and torch_operators.has_onednn_linear()
"""If this is true, float32 matmuls go to oneDNN and not to PyTorch's default, MKL.

MKL leaves AVX-512 unused on AMD's processors. Elsewhere MKL is faster, and it can add to its output in place.
"""

HAS_FAST_BFLOAT16_DOT = _IS_AMD_WITH_AVX512 and bool(_CAPABILITIES.get("avx512_bf16"))
"""If this is true, the native kernels multiply bfloat16 with the dot product instruction.

On AMD's processors that instruction has twice the rate of float32. It has not been measured on Intel's.
"""
