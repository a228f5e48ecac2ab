"""What suits this processor. Rules, not timed trials, so that runs are reproducible."""

import torch

_CAPABILITIES = torch.cpu.get_capabilities()
_IS_AMD_WITH_AVX512 = "AMD" in _CAPABILITIES.get("cpu_name", "") and torch.backends.cpu.get_cpu_capability() == "AVX512"

PREFERS_ONEDNN = (
    _IS_AMD_WITH_AVX512 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
"""PyTorch's default, MKL, leaves AVX-512 unused on AMD's processors. Elsewhere it is the faster, and adds in place."""

HAS_FAST_BFLOAT16_DOT = _IS_AMD_WITH_AVX512 and bool(_CAPABILITIES.get("avx512_bf16"))
"""On AMD's processors the instruction has twice the rate of float32. It has not been measured on Intel's."""
