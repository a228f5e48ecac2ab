"""Choosing the device and the compute type."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from lora_ops.choices import FUSED_ARCHITECTURES, Quantization
from lora_ops.kernels.selection import select_kernels
from lora_ops.memory.precision import choose_precision, is_stored_in_4_bits, stored_type
from lora_ops.pretrained import Pretrained, is_out_of_memory
from lora_ops.ranks import Place
from lora_ops.requests import HardwareOptions
from mlkit_core.errors import BadInput, Failed, first_line

# PEFT imports bitsandbytes, which on some CPUs asks for an inference kernel that training never uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    quantize: Quantization

    @property
    def dtype_name(self) -> str:
        return _name(self.dtype)

    def described(self) -> dict[str, Any]:
        types = {"dtype": _name(self.dtype), "weight_dtype": _name(self.weight_dtype)}
        return {"device": str(self.device), **types, "quantize": self.quantize}

    def widened(self) -> "Hardware":
        return replace(self, weight_dtype=self.dtype)

    def for_checkpoint(self, pretrained: Pretrained, options: HardwareOptions, plain_lora: bool = True) -> "Hardware":
        """With what the checkpoint decides: that it is quantised, or that it can stay as narrow as it is stored."""
        config = pretrained.config.to_dict()
        extras = ("modules_to_save", "use_dora", "trainable_token_indices", "lora_bias")
        own = pretrained.adapter.config if pretrained.adapter else {}
        plain_lora &= not any(map(own.get, extras)) and own.get("bias", "none") == "none"
        stored = stored_type(config) if plain_lora and config.get("model_type") in FUSED_ARCHITECTURES else None
        weights = choose_precision(options.dtype, options.weight_dtype, self.dtype_name, stored).weights
        quantize = "nf4" if is_stored_in_4_bits(config) else self.quantize
        return replace(self, weight_dtype=getattr(torch, weights), quantize=quantize)


def choose_hardware(options: HardwareOptions, place: Place | None = None) -> Hardware:
    device = _choose_device(options.device, place or Place())
    interprets = device.type == "cpu" and options.backend == "triton"
    native = torch.float32 if interprets else native_type(device)
    dtype, weight_dtype = (
        getattr(torch, name) for name in choose_precision(options.dtype, options.weight_dtype, _name(native))
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    select_kernels(options.backend, device, dtype)
    return Hardware(device, dtype, weight_dtype, options.quantize)


@contextmanager
def sharing_cores(place: Place) -> Iterator[None]:
    threads = torch.get_num_threads()
    if place.local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, threads // place.local_ranks))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
            "Use --quantize nf4 or shorter texts, or for training --memory recompute, offload or a --memory-limit.",
        ) from error


def _choose_device(name: str, place: Place) -> torch.device:
    """A machine's ranks take the GPUs in order, from the one that is named."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    first = int(name.partition(":")[2] or 0)
    if first + place.local_ranks > count:
        wanted = f"--device is {name}" + f" for {place.local_ranks} processes" * (place.local_ranks > 1)
        message = f"{wanted}, and PyTorch {torch.__version__} sees {count or 'no'} GPU{'s' * (count != 1)}."
        raise BadInput("device_unavailable", message, "Use --device auto, or check the driver and PyTorch's build.")
    return torch.device("cuda", first + place.local_rank)
