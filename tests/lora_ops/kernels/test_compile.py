"""Compiles the Triton kernels for each family of GPU, and checks the resources that they would use there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# This is the least that any GPU of each family has. sm_86 and sm_89, which run sm_80's configurations, have 99 KiB.
SHARED_MEMORY = {"sm_75": 64 * 1024, "sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
MATMUL_KERNELS = {
    "attention._backward_kv",
    "attention._backward_q",
    "attention._forward",
    "experts._linear",
    "experts._outer",
    "lora._backward_a",
    "lora._backward_b",
    "lora._forward_a",
    "lora._forward_b",
    "lora._glu_backward_a",
}
PIPELINED_KERNELS = {"experts._linear"}
"""Triton's race needs a loaded tile that has two uses. In these kernels' main loops, each tile feeds one matmul.
On a GPU, `test_triton.py` checks that they repeat to the bit."""
OTHER_KERNELS = {
    "convolution._convolve",
    "cross_entropy._softmax_tile",
    "decoding._add_rms_norm",
    "decoding._decode_attention",
    "decoding._rope_and_store",
    "glu._backward",
    "glu._forward",
    "rms_norm._backward",
    "rms_norm._forward",
    "rope._rope",
}
TARGETS = [
    ("sm_75", "float16"),  # It has no bfloat16.
    pytest.param("sm_90", "bfloat16", marks=pytest.mark.exhaustive),
    pytest.param("sm_80", "bfloat16", marks=pytest.mark.exhaustive),
    pytest.param("sm_80", "float16", marks=pytest.mark.exhaustive),
    pytest.param("sm_90", "float16", marks=pytest.mark.exhaustive),
    pytest.param("gfx942", "bfloat16", marks=pytest.mark.exhaustive),
    pytest.param("gfx942", "float16", marks=pytest.mark.exhaustive),
]


def compile_kernels(target, dtype, **options):
    """Run `compile_kernels.py`, and return its summary of each kernel."""
    command = [sys.executable, "-m", "tests.lora_ops.kernels.compile_kernels", target, dtype, json.dumps(options)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(("target", "dtype"), TARGETS)
def test_every_configuration_compiles_within_the_gpus_limits(target, dtype):
    kernels = compile_kernels(target, dtype)
    expected_names = OTHER_KERNELS if target == "sm_75" else OTHER_KERNELS | MATMUL_KERNELS | {"experts._add_by_token"}
    assert {kernel["name"] for kernel in kernels} == expected_names
    for kernel in kernels:
        assert kernel["spills"] == [0, 0], kernel
        assert not kernel["has_race"] or kernel["name"] in PIPELINED_KERNELS, kernel
        assert kernel["shared_memory"] <= SHARED_MEMORY[target], kernel
        is_16_bit_matmul = kernel["name"] in MATMUL_KERNELS and kernel["constants"]["dtype"] == f"torch.{dtype}"
        assert kernel["uses_tensor_cores"] or not is_16_bit_matmul, kernel


@pytest.mark.exhaustive
def test_the_race_that_software_pipelining_causes_is_detected():
    kernels = compile_kernels("sm_90", "bfloat16", num_stages=2)
    assert "lora._backward_b" in {kernel["name"] for kernel in kernels if kernel["has_race"]}
