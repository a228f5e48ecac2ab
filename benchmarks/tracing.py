"""Records what the work on `meta` tensors would ask of a GPU: its launches, their bytes, and the peak."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.simulated_streams import SimulatedStreams
from lora_ops.engine import engine
from lora_ops.engine.layer import Layer
from lora_ops.kernels import flash_attention
from lora_ops.kernels.selection import Needs, Selection, selection_for

aten = torch.ops.aten
META = torch.device("meta")
_COPIES = {aten._to_copy, aten.copy_}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}
_MATMULS = {aten.mm, aten.addmm, aten.addmm_}
_ATTENTION = {
    aten._flash_attention_forward,
    aten._flash_attention_backward,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
}
_ADDED_TO = {"_forward_b": "y", "_backward_a": "dx"}
"""For each Triton kernel that can add to its output, this names that output, which it then reads as well."""
FROZEN_WIDTH = 512
"""A matmul counts as one with a frozen weight if no dimension of its operands is smaller than this."""
ALLOCATION_UNIT = 512
"""The CUDA allocator rounds each allocation up to a multiple of this many bytes."""


class Kernel(NamedTuple):
    """Describes one launch of a kernel. `bytes` is the total size of the tensors that it reads and writes."""

    name: str
    bytes: int
    is_compute_bound: bool = False
    """This is true for attention, and for a matmul with a frozen weight."""
    programs: int | None = None
    """A Triton kernel's grid has this many programs. Other kernels have None."""
    added_to: int = 0
    """A frozen matmul reads this many extra bytes because it adds to its output."""


@dataclass
class Trace:
    """Holds what the traced work would ask of a GPU."""

    layers: dict[int, list[Kernel]] = field(default_factory=dict)
    """These are the kernels of both passes, by layer in the order of the forward pass."""
    host_syncs: Counter[int] = field(default_factory=Counter)
    """This counts the copies for which the host waits, under the keys of `layers`."""
    faults: list[str] = field(default_factory=list)
    """These describe operators that mix devices, make the host wait inside a layer, or race with another stream."""
    overlaps: list[int] = field(default_factory=list)
    """For each copy of streamed weights, this counts the compute-bound kernels that can run while it is under way."""
    peak_bytes: int = 0
    current_layer: int | None = None

    @contextmanager
    def attributing_to(self, layer: int) -> Iterator[None]:
        """Count the kernels of the block under this key of `layers`."""
        with patch.object(self, "current_layer", layer):
            yield

    @property
    def middle_layer(self) -> list[Kernel]:
        """Return a typical layer's kernels. The first layer needs no dx, and the last skips unsupervised tokens."""
        return list(self.layers.values())[len(self.layers) // 2]


class _Tracing(TorchDispatchMode):
    """Records each operator that touches a `meta` tensor in a `Trace`.

    Only copies are checked for making the host wait. Any other read, such as `item`, raises on a `meta` tensor.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.streams = SimulatedStreams(trace.faults, trace.overlaps)
        self._live: dict[int, int] = {}

    def record(self, kernel: Kernel, tensors: list[Tensor], copied_into: Tensor | None = None) -> None:
        on_device = [each for each in tensors if each.is_meta]
        self.streams.launch(kernel.name, on_device, copied_into, kernel.is_compute_bound)
        if self.trace.current_layer is not None and not self.streams.is_in_reader:
            self.trace.layers.setdefault(self.trace.current_layer, []).append(kernel)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = function.overloadpacket
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        inputs = tensors_in((args, kwargs))
        to_host = operator is aten.copy_ and args[0].is_cpu and args[1].is_meta
        result = args[0] if to_host else function(*args, **kwargs)
        outputs = tensors_in(result)
        if not any(each.is_meta for each in (*inputs, *outputs)):
            return result
        has_host_tensor = any(each.is_cpu and each.ndim > 0 for each in (*inputs, *outputs))
        if operator not in _NO_KERNEL and has_host_tensor:
            if operator not in _COPIES:
                self.trace.faults.append(f"{operator} mixes devices")
            elif self.trace.current_layer is not None and not _is_non_blocking(args, kwargs):
                self.trace.faults.append(f"{operator} makes the host wait in a layer")
                self.trace.host_syncs[self.trace.current_layer] += 1
        workspace = _flash_workspace(q=args[1], k=args[2]) if operator is aten._flash_attention_backward else 0
        self._allocate(outputs, inputs, workspace)
        if not function.is_view and operator not in _NO_KERNEL:
            is_frozen = operator in _MATMULS and min(min(each.shape) for each in inputs[-2:]) >= FROZEN_WIDTH
            moved = sum(each.nbytes for each in (*inputs, *outputs))
            added_to = args[0].nbytes if is_frozen and operator is aten.addmm_ else 0
            kernel = Kernel(operator.__name__, moved, is_frozen or operator in _ATTENTION, added_to=added_to)
            copied_into = args[0] if operator is aten.copy_ and not to_host else None
            self.record(kernel, [*inputs, *outputs], copied_into)
        return result

    def _allocate(self, outputs: list[Tensor], inputs: list[Tensor], workspace: int) -> None:
        known = {each.untyped_storage()._cdata for each in inputs}
        for storage in (each.untyped_storage() for each in outputs if each.is_meta):
            if storage._cdata not in known and storage._cdata not in self._live:
                self._live[storage._cdata] = math.ceil(storage.nbytes() / ALLOCATION_UNIT) * ALLOCATION_UNIT
                weakref.finalize(storage, self._free, storage._cdata)
        self.trace.peak_bytes = max(self.trace.peak_bytes, sum(self._live.values()) + workspace)

    def _free(self, key: int) -> None:
        del self._live[key]
        self.streams.free(key)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_non_blocking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a copy was given `non_blocking=True`, which `copy_` takes as its third argument."""
    return bool(kwargs.get("non_blocking")) or args[2:] == (True,)


def _flash_workspace(q: Tensor, k: Tensor) -> int:
    """Return the bytes that FlashAttention's backward pass allocates for itself.

    It holds dq in float32, and with grouped-query attention also dk and dv for every query head. `q` and `k` have the
    shape (tokens, heads, head size).
    """
    dq_bytes = 4 * q.numel()
    has_grouped_queries = k.shape[1] < q.shape[1]
    if not has_grouped_queries:
        return dq_bytes
    dk_bytes = len(k) * q[0].numel() * k.element_size()
    return dq_bytes + 2 * dk_bytes


def _efficient_attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, **options: Any) -> Tensor:
    """Call the kernel that SDPA takes on a GPU without FlashAttention. On `meta` tensors it would store the scores."""
    bias = None if attn_mask is None else attn_mask.expand(*q.shape[:2], *attn_mask.shape)
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, q.requires_grad, **options)[0]


def run_first_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for Triton's autotuner, which would time a library's kernel on a GPU to choose its configuration."""
    return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())


@contextmanager
def tracing(gpu_has_flash: bool = True) -> Iterator[Trace]:
    """Trace the block's work. A GPU older than Ampere, such as a T4, has no FlashAttention."""
    mode = _Tracing(Trace())
    one_pass = Layer.one_pass

    def launch(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> None:
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        # A tensor may be passed twice, as a placeholder for an operand that is absent.
        by_address = {(each.untyped_storage()._cdata, each.storage_offset()): each for each in tensors_in(named)}
        tensors = list(by_address.values())
        if not all(each.is_meta for each in tensors):
            mode.trace.faults.append(f"{kernel.__name__} is given a tensor on the host")
        if named.get("adds"):  # The output is counted twice, since it is read and then written.
            tensors.append(named[_ADDED_TO[kernel.__name__]])
        name = f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}"
        is_compute_bound = name.startswith("attention.") or name == "experts._linear"
        programs = math.prod(grid(named) if callable(grid) else grid)
        mode.record(Kernel(name, sum(each.nbytes for each in tensors), is_compute_bound, programs), tensors)

    def select_kernels(backend: str, device: torch.device, dtype: torch.dtype, needs: Needs) -> Selection:
        """Choose as on a GPU whose kernels all pass their check."""
        return selection_for(needs, dtype, (9, 0) if gpu_has_flash else (7, 5), check=lambda groups: {})

    @contextmanager
    def attributed(layer: Layer, *args: Any, **kwargs: Any) -> Iterator[None]:
        with mode.trace.attributing_to(id(layer)), one_pass(layer, *args, **kwargs):
            yield

    with ExitStack() as stack:
        for target, name, value in (
            (triton.JITFunction, "run", launch),
            (triton.runtime.Autotuner, "run", run_first_config),
            (Layer, "one_pass", attributed),
            (flash_attention, "has_flash", lambda _, *heads: gpu_has_flash and flash_attention.takes(*heads)),
            (F, "scaled_dot_product_attention", _efficient_attention),
            (engine, "select_kernels", select_kernels),
        ):
            stack.enter_context(patch.object(target, name, value))
        for stream_patch in mode.streams.patches():
            stack.enter_context(stream_patch)
        yield stack.enter_context(mode).trace
