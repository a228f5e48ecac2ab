"""Chooses the kernels for a device and a dtype, and gives the reason for that choice."""

import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch

from lora_ops.architectures.spec import DeltaNetSpec, ModelSpec, MoeSpec, ShortConvSpec
from lora_ops.choices import Backend
from lora_ops.kernels.cpu.builds import NOT_BUILT
from lora_ops.kernels.cpu.library import DTYPES as NATIVE_DTYPES
from lora_ops.kernels.cpu.library import library, runnable_builds
from lora_ops.kernels.interface import GROUPS, REFERENCE, Kernels, native_kernels, triton_kernels
from lora_ops.kernels.self_check import FLASH_ATTENTION, TOLERANCE, gpu_mismatches
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag


class Selection(NamedTuple):
    """Holds the chosen kernels, and the reason that results give as `backend_reason`."""

    kernels: Kernels
    reason: str


class Needs(NamedTuple):
    """Says which kernels a model uses. Compiling the others for their check would only take time."""

    groups: frozenset[str]
    has_nf4_experts: bool = False

    @classmethod
    def of(cls, spec: ModelSpec, is_quantized: bool) -> "Needs":
        groups = COMMON_NEEDS.groups.union(*(_GROUPS_OF_BLOCK.get(type(body), ()) for body in spec.bodies))
        return cls(groups, has_nf4_experts=is_quantized and "experts" in groups)


COMMON_NEEDS = Needs(frozenset({"lora", "rms_norm", "rope", "glu", "cross_entropy", "attention", "decoding"}))
ALL_NEEDS = Needs(COMMON_NEEDS.groups | {"experts", "convolution", "delta_rule"})
_GROUPS_OF_BLOCK: dict[type, tuple[str, ...]] = {
    MoeSpec: ("experts",),
    ShortConvSpec: ("convolution",),
    DeltaNetSpec: ("convolution", "delta_rule"),
}


def select_kernels(
    backend: Backend, device: torch.device, dtype: torch.dtype, needs: Needs = COMMON_NEEDS
) -> Selection:
    """Return the kernels of the requested back end. `auto` means Triton on a GPU, and the native kernels elsewhere.

    If that back end cannot run, `auto` falls back to the reference kernels, and any other request raises `BadInput`.
    On a GPU, only the kernels that are needed are checked, and the others are the reference's.
    """
    if backend == "torch":
        return Selection(REFERENCE, "as requested")
    if backend == "native":
        return _select_native(device, dtype, is_required=True)
    if backend == "triton":
        return _select_triton(device, dtype, needs, is_required=True)
    if device.type == "cuda":
        return _select_triton(device, dtype, needs, is_required=False)
    return _select_native(device, dtype, is_required=False)


def _select_native(device: torch.device, dtype: torch.dtype, is_required: bool) -> Selection:
    obstacle = _native_obstacle(device, dtype)
    if obstacle is None:
        return Selection(native_kernels(), f"the {runnable_builds()[0]} build runs on this CPU")
    if is_required:
        raise _unavailable_error("native", obstacle)
    return Selection(REFERENCE, obstacle)


def _select_triton(device: torch.device, dtype: torch.dtype, needs: Needs, is_required: bool) -> Selection:
    obstacle = _triton_obstacle(dtype)
    if obstacle and is_required:
        raise _unavailable_error("Triton", obstacle)
    if obstacle:
        return Selection(REFERENCE, obstacle)
    if device.type == "cuda":
        return _select_for_gpu(device, dtype, needs)
    return _select_interpreter(dtype, needs)


def _select_interpreter(dtype: torch.dtype, needs: Needs) -> Selection:
    """Return the Triton kernels wrapped so that they run on a CPU."""
    if dtype == torch.bfloat16:
        raise BadInput(
            "backend_unavailable",
            "Triton's interpreter, which runs the kernels on a CPU, gets bfloat16 matmuls wrong.",
            f"Use {flag('--dtype', 'float32')} or {flag('--backend', 'torch')}.",
        )
    from lora_ops.kernels.triton.interpreter import interpreted

    reason = "as requested, in Triton's interpreter, which is slow"
    if "delta_rule" in needs.groups:
        reason += "; the delta rule is PyTorch's, since flash-linear-attention needs a GPU"
    return Selection(triton_kernels().wrapped(interpreted).with_reference(["delta_rule"]), reason)


def _unavailable_error(backend: str, obstacle: str) -> BadInput:
    message = f"The {backend} kernels cannot be used, because {obstacle}."
    return BadInput("backend_unavailable", message, f"Use {flag('--backend', 'torch')}.")


def _native_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the native kernels cannot be used, or None if they can."""
    if device.type != "cpu":
        return "the native kernels need a CPU"
    if dtype not in NATIVE_DTYPES:
        return f"the native kernels do not take {dtype}"
    if not runnable_builds():
        return NOT_BUILT
    try:
        library()
    except OSError as error:
        return f"the native kernels cannot be loaded ({error})"
    return None


def _triton_obstacle(dtype: torch.dtype) -> str | None:
    """Return why the Triton kernels cannot be used, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if dtype not in TOLERANCE:
        return f"the kernels do not take {dtype}"
    return None


@cache
def _select_for_gpu(device: torch.device, dtype: torch.dtype, needs: Needs) -> Selection:
    capability = None if torch.version.hip else torch.cuda.get_device_capability(device)
    check = partial(gpu_mismatches, device, dtype, with_nf4_experts=needs.has_nf4_experts)
    return selection_for(needs, dtype, capability, check)


def selection_for(
    needs: Needs, dtype: torch.dtype, capability: tuple[int, int] | None, check: Callable[[list[str]], dict[str, str]]
) -> Selection:
    """Return the Triton kernels, with the reference in place of each group that is slow or wrong on such a GPU.

    `check` is given the names of groups, and returns what is wrong with each that fails.
    """
    slow = {group: reason for group, reason in slow_in_triton(capability, dtype).items() if group in needs.groups}
    faulty = check([*sorted(needs.groups - slow.keys()), FLASH_ATTENTION])
    if faulty:
        faults = "; ".join(faulty.values())
        warnings.warn(
            f"mlkit is not using its fast kernel for {', '.join(faulty)}: on this GPU {faults}.", stacklevel=2
        )
    if very_slow := [slow[group] for group in ("experts", "delta_rule") if group in slow]:
        warnings.warn(f"This model runs slowly here, because {' and '.join(very_slow)}.", stacklevel=2)

    replaced = faulty | slow
    groups_in_triton = needs.groups - replaced.keys()
    kernels = triton_kernels().with_reference(GROUPS.keys() - groups_in_triton)
    if FLASH_ATTENTION not in faulty:
        kernels = kernels.with_flash_attention()
    if not groups_in_triton:
        kernels = replace(kernels, name="torch")
    if replaced:
        return Selection(kernels, "; ".join(replaced.values()))
    return Selection(kernels, "the kernels match the reference on this GPU")


def slow_in_triton(capability: tuple[int, int] | None, dtype: torch.dtype) -> dict[str, str]:
    """Return the groups of kernels that are slower in Triton than in PyTorch on such a GPU, each with the reason.

    `capability` is the CUDA compute capability, or None for an AMD GPU. Before sm_80, and in float32, Triton's matmuls
    do not use the tensor cores. flash-linear-attention would use them in float32, but only by rounding to TF32.
    """
    if capability is not None and capability < (8, 0):
        return {
            "lora": "LoRA uses cuBLAS on GPUs older than Ampere",
            "experts": "the experts run one by one on GPUs older than Ampere",
            "attention": "attention uses SDPA on GPUs older than Ampere",
            "delta_rule": "the delta rule runs a chunk at a time on GPUs older than Ampere",
        }
    if dtype == torch.float32:
        return {
            "attention": "attention uses SDPA in float32",
            "delta_rule": "the delta rule runs a chunk at a time in float32",
        }
    return {}
