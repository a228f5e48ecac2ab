import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The least that a GPU of each family has: 99 KiB on sm_86 and sm_89, which run sm_80's configurations.
SHARED_MEMORY = {"sm_75": 64 * 1024, "sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
LORA = {"lora._backward_a", "lora._backward_b", "lora._forward_a", "lora._forward_b", "lora._glu_backward_a"}
OTHERS = {
    "cross_entropy._softmax_tile",
    "glu._backward",
    "glu._forward",
    "rms_norm._backward",
    "rms_norm._forward",
    "rope._rope",
}
IN_CI = {("sm_75", "float16"), ("sm_90", "bfloat16")}
TARGETS = [
    pytest.param(name, dtype, marks=[pytest.mark.exhaustive] * ((name, dtype) not in IN_CI))
    for name in SHARED_MEMORY
    for dtype in ("bfloat16", "float16")
    if (name, dtype) != ("sm_75", "bfloat16")
]


def compiled(target, dtype, **options):
    command = [sys.executable, "-m", "tests.lora_ops.kernels.compile_kernels", target, dtype, json.dumps(options)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(("target", "dtype"), TARGETS)
def test_every_configuration_compiles_within_the_gpus_means(target, dtype):
    kernels = compiled(target, dtype)
    assert {kernel["name"] for kernel in kernels} == (OTHERS if target == "sm_75" else OTHERS | LORA)
    for kernel in kernels:
        assert (kernel["spills"], kernel["races"]) == ([0, 0], False), kernel
        assert kernel["shared"] <= SHARED_MEMORY[target], kernel
        assert kernel["tensor_cores"] == (kernel["name"] in LORA), kernel


@pytest.mark.exhaustive
def test_the_race_is_recognised_where_software_pipelining_brings_it():
    assert "lora._backward_b" in {
        kernel["name"] for kernel in compiled("sm_90", "bfloat16", num_stages=2) if kernel["races"]
    }
