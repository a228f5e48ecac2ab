"""Choosing the device and the compute type."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lora_ops.kernels.selection import select_kernels
from lora_ops.pretrained import is_out_of_memory
from lora_ops.requests import HardwareOptions
from mlkit_core.errors import BadInput, Failed, first_line


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_hardware(options: HardwareOptions) -> Hardware:
    device = _choose_device(options.device)
    interprets = device.type == "cpu" and options.backend == "triton"
    native = torch.float32 if interprets else native_type(device)
    dtype = native if options.dtype == "auto" else getattr(torch, options.dtype)
    select_kernels(options.backend, device, dtype)
    return Hardware(device, dtype)


def native_type(device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32, so the checkpoint's own type is no guide."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise Failed(
            "out_of_memory",
            f"The device ran out of memory: {first_line(error)}.",
            "Use a lower --max-length or, for training, --memory recompute or a --memory-limit.",
        ) from error


def _choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        message = f"--device is {name}, and PyTorch {torch.__version__} sees {count or 'no'} GPU{'s' * (count != 1)}."
        raise BadInput("device_unavailable", message, "Use --device auto, or check the driver and PyTorch's build.")
    return torch.device("cuda", index)
