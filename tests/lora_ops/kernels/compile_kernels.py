"""Compiles every configuration that the launchers can ask for, for a GPU that need not be present.

`test_compile.py` runs this in a process of its own, because the interpreter leaves Triton unable to compile. The
arguments are the target, the dtype, and extra launch options as JSON. It prints a line of JSON for each compiled
kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lora_ops.architectures.spec import Activation
from lora_ops.kernels import selection, trials
from lora_ops.kernels.interface import triton_kernels
from lora_ops.kernels.triton.lora import RANK_TILES

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
LLAMA_8B = trials.Case(tokens=96, inputs=4096, outputs=14336, heads=32, kv_heads=8, head_dim=128)
CASES = [
    *(replace(LLAMA_8B, rank=rank, dropout=dropout) for rank in RANK_TILES for dropout in (0.0, 0.1)),
    # A rank under 16 is not aligned, and compiles differently.
    replace(LLAMA_8B, rank=8, head_dim=256, cap=30.0, quantized=True),
    replace(
        LLAMA_8B,
        head_dim=512,
        rotary_fraction=0.25,
        activation=Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0),
    ),
]


class AbsentGpu:
    """Stands in for Triton's driver, and reports the target to compile for."""

    def __init__(self, target):
        self._target = target

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_all(target, dtype, options):
    """Return the name, the compile-time constants and the compiled code of each kernel that the trials launch."""
    triton.runtime.driver.set_active(AbsentGpu(target))
    compiled = {}
    real_run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = real_run(self, *args, grid=grid, warmup=True, **(kwargs | options))
        module = self.module.split(".")[-1]
        constants = {name: str(value) for name, value in kwargs.items() if name.isupper()}
        constants["dtype"] = str(args[0].dtype)
        compiled[kernel.hash] = (f"{module}.{self.__name__}", constants, kernel)

    def draw_zeros(*shape):
        return torch.zeros(shape, dtype=dtype)

    triton.JITFunction.run = compile_only
    torch.version.hip = "simulated" if target.backend == "hip" else None
    capability = (target.arch // 10, 0) if target.backend == "cuda" else None
    groups_left_out = {"delta_rule", *selection.slow_in_triton(capability, dtype)}  # The delta rule is a library's.
    for trial in trials.TRIALS:
        if trial.__name__ not in groups_left_out:
            for case in CASES:
                trial(triton_kernels(), draw_zeros, case)
    if "experts" not in groups_left_out:
        # Under autocast, the weights may be wider than the inputs. With --dtype float32, they may be narrower.
        trials.experts(triton_kernels(), draw_zeros, replace(LLAMA_8B, weight_dtype=torch.float32))
        for weight_dtype in (dtype, torch.float32):
            trials.experts(
                triton_kernels(), lambda *shape: torch.zeros(shape), replace(LLAMA_8B, weight_dtype=weight_dtype)
            )
    return compiled.values()


def spill_counts(kernel):
    """Return the two numbers by which the compiler reports registers that spilled to memory."""
    if "amdgcn" in kernel.asm:
        counts = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", kernel.asm["amdgcn"])
        return [int(count) for count in counts]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(count) for count in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)]


def uses_tensor_cores(kernel):
    if "amdgcn" in kernel.asm:
        return "v_mfma" in kernel.asm["amdgcn"]
    return bool(re.search(r"mma\.sync|wgmma", kernel.asm["ptx"]))


def has_race(kernel):
    """Return whether a loop refills shared memory that a wgmma of an earlier iteration may still be reading."""
    code = kernel.asm["ttgir"]
    left_in_flight = re.search(r"warp_group_dot_wait.*pendings = [1-9]", code)
    return bool(left_in_flight and "async_copy_global_to_local" in code)


def main(target, dtype, options_json):
    for name, constants, kernel in compile_all(TARGETS[target], getattr(torch, dtype), json.loads(options_json)):
        summary = {
            "name": name,
            "constants": constants,
            "has_race": has_race(kernel),
            "spills": spill_counts(kernel),
            "shared_memory": kernel.metadata.shared,
            "uses_tensor_cores": uses_tensor_cores(kernel),
        }
        sys.stdout.write(json.dumps(summary) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
