"""Loads the fastest build of the C kernels that this processor can run, and converts arguments for it."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lora_ops.kernels.cpu.builds import INSTRUCTION_SETS, library_path

DTYPES = (torch.float32, torch.bfloat16)
"""The C kernels read and write these dtypes."""
WEIGHT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
"""These and `BFLOAT16_PAIRS` mirror the types of a weight in `weights.h`."""
BFLOAT16_PAIRS = 3


class Matrix(ctypes.Structure):
    """Mirrors the `Matrix` struct of `common.h`. C sees only an address, so `tensor` keeps the memory alive."""

    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64), ("is_bfloat16", ctypes.c_int64))
    tensor: Tensor


def runnable_builds() -> list[str]:
    """Return the installed builds that this processor can run, fastest first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    if best not in INSTRUCTION_SETS:
        best = "portable"
    supported = INSTRUCTION_SETS[INSTRUCTION_SETS.index(best) :]
    return [name for name in supported if library_path(name)]


class _Recorder:
    """Stands in for the library, and reports each call of a kernel as it makes it."""

    def __init__(self, on_call: Callable[[Callable[..., Any], tuple[Any, ...]], None]) -> None:
        self._on_call = on_call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        kernel = getattr(_load(), name)

        def call(*arguments: Any) -> Any:
            self._on_call(kernel, arguments)
            return kernel(*arguments)

        return call


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def recording_calls(on_call: Callable[[Callable[..., Any], tuple[Any, ...]], None]) -> Iterator[None]:
    """Give `on_call` each C kernel that is called within the block, with its arguments."""
    token = _recorder.set(_Recorder(on_call))
    try:
        yield
    finally:
        _recorder.reset(token)


def library() -> ctypes.CDLL | _Recorder:
    """Return the object whose attributes are the C kernels."""
    return _recorder.get() or _load()


@cache
def _load() -> ctypes.CDLL:
    """Load the fastest build. Since torch is loaded first, the build uses PyTorch's OpenMP runtime and threads."""
    return ctypes.CDLL(library_path(runnable_builds()[0]))


def matrix(tensor: Tensor | None) -> Matrix:
    """Describe a tensor to C as a matrix whose columns are all its dimensions after the first.

    The tensor is copied only if C cannot read it in place. None becomes a matrix with a null address.
    """
    if tensor is None:
        return Matrix()
    if tensor.dtype not in DTYPES:
        tensor = tensor.float()
    has_contiguous_rows = tensor.is_contiguous() or tensor[:1].is_contiguous()
    if not has_contiguous_rows:
        tensor = tensor.contiguous()
    view = Matrix(tensor.data_ptr(), tensor.stride(0), tensor.dtype == torch.bfloat16)
    view.tensor = tensor
    return view


def pointer(tensor: Tensor | None) -> ctypes.c_void_p:
    """Return the address of a contiguous tensor, or a null pointer for None. The caller keeps the tensor alive."""
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())
