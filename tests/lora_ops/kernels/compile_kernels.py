"""Compiles every configuration that the launchers can ask for, for one GPU that need not be there.

Run by `test_compile.py` in a process of its own, because the interpreter leaves Triton unable to compile.
Prints a JSON line for each compiled kernel.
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
from lora_ops.kernels.interface import GROUPS, triton_kernels
from lora_ops.kernels.triton.lora import RANK_TILES

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
LLAMA_8B = trials.Case(tokens=48, inputs=4096, outputs=14336, heads=32, kv_heads=8, head_dim=128)
CASES = [
    *(replace(LLAMA_8B, rank=rank, dropout=dropout) for rank in RANK_TILES for dropout in (0.0, 0.1)),
    replace(LLAMA_8B, rank=8, cap=30.0),  # a rank under 16 is not aligned, and compiles differently
    replace(LLAMA_8B, head_dim=512, rotary_share=0.25, activation=Activation("silu", 1.702, 7.0, 1.0)),
]


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_all(target, dtype, options):
    triton.runtime.driver.set_active(AbsentGpu(target))
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs | options)
        constants = {name: value for name, value in kwargs.items() if name.isupper()}
        compiled[kernel.hash] = (f"{self.module.rpartition('.')[2]}.{self.__name__}", constants, kernel)

    triton.JITFunction.run = compile_only
    kernels = triton_kernels().with_reference(
        selection.slow_in_triton((target.arch // 10, 0) if target.backend == "cuda" else None)
    )
    for trial in (
        each for each in trials.TRIALS if getattr(kernels, GROUPS[each.__name__][0]).__module__.count("triton")
    ):
        for case in CASES:
            trial(kernels, lambda *shape: torch.zeros(shape, dtype=dtype), case)
    return compiled.values()


def resources(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        spills = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", code)
        return spills, "v_mfma" in code
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(r"(?:STACK|LOCAL):(\d+)", usage), bool(re.search(r"mma\.sync|wgmma", kernel.asm["ptx"]))


def races(kernel):
    """Whether a loop refills a buffer in shared memory while a wgmma of an earlier pass may still be reading it."""
    code = kernel.asm["ttgir"]
    left_in_flight = re.search(r"warp_group_dot_wait.*pendings = [1-9]", code)
    return bool(left_in_flight and "async_copy_global_to_local" in code)


if __name__ == "__main__":
    for name, constants, kernel in compile_all(
        TARGETS[sys.argv[1]], getattr(torch, sys.argv[2]), json.loads(sys.argv[3])
    ):
        spills, tensor_cores = resources(kernel)
        figures = {"spills": list(map(int, spills)), "shared": kernel.metadata.shared, "tensor_cores": tensor_cores}
        sys.stdout.write(json.dumps({"name": name, "constants": constants, "races": races(kernel), **figures}) + "\n")
