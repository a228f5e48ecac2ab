"""Shelves: where tensors wait for the backward pass, outside the device's memory."""

import tempfile
import weakref
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from mlkit_core.home import home_folder


class Shelf(Protocol):
    def put(self, tensor: Tensor) -> int:
        """Return the tensor's place. The caller must not change the tensor afterwards."""

    def take(self, place: int) -> Tensor:
        """Fastest in the reverse order of `put`."""


def shelf_for(device: torch.device) -> Shelf:
    return PinnedShelf(device) if device.type == "cuda" else FileShelf(device)


def shelving_saved_tensors(device: torch.device) -> AbstractContextManager[None]:
    """Shelve the activations that autograd saves within the block, which under checkpointing are the layers' inputs."""
    shelf = shelf_for(device)

    def pack(tensor: Tensor) -> Any:
        return shelf.put(tensor) if tensor.ndim == 3 and tensor.device == device else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda kept: shelf.take(kept) if isinstance(kept, int) else kept
    )


class FileShelf:
    """A scratch file without a name, which the system removes however the process ends."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Not in the temporary folder, which is often itself in memory.
        self._file = tempfile.TemporaryFile(dir=home_folder("scratch"))  # noqa: SIM115 - lives as long as the graph
        self._layouts: dict[int, tuple[torch.Size, torch.dtype]] = {}
        weakref.finalize(self, self._file.raw.close)

    def put(self, tensor: Tensor) -> int:
        place = self._file.seek(0, 2)
        self._layouts[place] = tensor.shape, tensor.dtype
        self._file.write(_bytes_of(tensor.detach().cpu().contiguous()))
        return place

    def take(self, place: int) -> Tensor:
        shape, dtype = self._layouts[place]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(place)
        self._file.readinto(_bytes_of(tensor))
        return tensor.to(self._device)


class PinnedShelf:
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

    def take(self, place: int) -> Tensor:
        if place not in self._fetched:
            self._fetch(place)
        tensor = self._fetched.pop(place)
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        if place:
            self._fetch(place - 1)
        return tensor

    def _fetch(self, place: int) -> None:
        self._fetched = {place: torch.empty_like(self._on_host[place], device=self._device)}
        self._copy(self._on_host[place], self._fetched[place])
        self._fetched[place].record_stream(self._stream)

    def _copy(self, source: Tensor, target: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data
