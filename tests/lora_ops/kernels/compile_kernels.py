"""Compiles every configuration that the launchers can ask for, for one GPU that need not be there.

Run by `test_compile.py` in a process of its own, because a process either interprets Triton kernels or compiles them.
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

from lora_ops.kernels import trials
from lora_ops.kernels.interface import triton_kernels
from lora_ops.kernels.lora_triton import RANK_TILES

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
LLAMA_8B = trials.Case(tokens=48, inputs=4096, outputs=14336, heads=32, kv_heads=8, head_size=128)
CASES = [
    *(replace(LLAMA_8B, rank=rank, dropout=dropout) for rank in RANK_TILES for dropout in (0.0, 0.1)),
    replace(LLAMA_8B, rank=8, cap=30.0),  # a rank under 16 is not aligned, and compiles differently
]


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_all(target, dtype):
    triton.runtime.driver.set_active(AbsentGpu(target))
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        constants = {name: value for name, value in kwargs.items() if name.isupper()}
        compiled[kernel.hash] = (f"{self.module.rpartition('.')[2]}.{self.__name__}", constants, kernel)

    triton.JITFunction.run = compile_only
    for trial in set(trials.TRIALS) - {trials.attention}:
        for case in CASES:
            trial(triton_kernels(), lambda *shape: torch.zeros(shape, dtype=dtype), case)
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


if __name__ == "__main__":
    for name, constants, kernel in compile_all(TARGETS[sys.argv[1]], getattr(torch, sys.argv[2])):
        spills, tensor_cores = resources(kernel)
        figures = {"spills": list(map(int, spills)), "shared": kernel.metadata.shared, "tensor_cores": tensor_cores}
        sys.stdout.write(json.dumps({"name": name, "constants": constants, **figures}) + "\n")
