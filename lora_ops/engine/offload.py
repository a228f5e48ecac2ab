"""Offload buffers: where tensors wait for the backward pass, outside the device's memory."""

import tempfile
import weakref
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from mlkit_core.home import home_folder


class OffloadBuffer(Protocol):
    def put(self, tensor: Tensor) -> int:
        """Return the tensor's key. The caller must not change the tensor afterwards."""

    def take(self, key: int) -> Tensor:
        """Fastest in the reverse order of `put`."""


def offload_buffer(device: torch.device) -> OffloadBuffer:
    return FileBuffer(device) if device.type == "cpu" else PinnedBuffer(device)


def offloading_saved_tensors(device: torch.device) -> AbstractContextManager[None]:
    """Offload the activations that autograd saves within the block: under checkpointing, the layers' inputs."""
    buffer = offload_buffer(device)

    def pack(tensor: Tensor) -> Any:
        return buffer.put(tensor) if tensor.ndim == 3 and tensor.device == device else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda saved: buffer.take(saved) if isinstance(saved, int) else saved
    )


class FileBuffer:
    """A scratch file without a name, which the system removes however the process ends."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Not in the temporary folder, which is often itself in memory.
        self._file = tempfile.TemporaryFile(dir=home_folder("scratch"))  # noqa: SIM115 - lives as long as the graph
        self._layouts: dict[int, tuple[torch.Size, torch.dtype]] = {}
        weakref.finalize(self, self._file.raw.close)

    def put(self, tensor: Tensor) -> int:
        key = self._file.seek(0, 2)
        self._layouts[key] = tensor.shape, tensor.dtype
        self._file.write(_bytes_of(tensor.detach().cpu().contiguous()))
        return key

    def take(self, key: int) -> Tensor:
        shape, dtype = self._layouts[key]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(key)
        self._file.readinto(_bytes_of(tensor))
        return tensor.to(self._device)


class PinnedBuffer:
    """Pinned host memory. Copies run on a stream of their own, and each `take` starts fetching the next tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._on_host: list[Tensor] = []
        self._fetched: dict[int, Tensor] = {}

    def put(self, tensor: Tensor) -> int:
        self._on_host.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True))
        self._copy(tensor.detach(), self._on_host[-1])
        tensor.record_stream(self._stream)  # or its memory could be reused before the copy has read it
        return len(self._on_host) - 1

    def take(self, key: int) -> Tensor:
        if key not in self._fetched:
            self._fetch(key)
        tensor = self._fetched.pop(key)
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        if key:
            self._fetch(key - 1)
        return tensor

    def _fetch(self, key: int) -> None:
        self._fetched = {key: torch.empty_like(self._on_host[key], device=self._device)}
        self._copy(self._on_host[key], self._fetched[key])
        self._fetched[key].record_stream(self._stream)

    def _copy(self, source: Tensor, target: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data
