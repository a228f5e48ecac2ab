import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The least that a card of each family has: 99 KiB on the sm_86 and sm_89 cards, which run sm_80's configurations.
SHARED_MEMORY = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
KERNELS = {
    "cross_entropy_triton._absorb",
    "lora_triton._backward_a",
    "lora_triton._backward_b",
    "lora_triton._forward",
    "rms_norm_triton._backward",
    "rms_norm_triton._forward",
    "rope_triton._rotate",
    "swiglu_triton._backward",
    "swiglu_triton._forward",
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_configuration_compiles_within_the_cards_means(target, dtype):
    script = Path(__file__).with_name("compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script, target, dtype], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["spills"] == [0, 0], kernel
        assert kernel["shared"] <= SHARED_MEMORY[target], kernel
        assert kernel["tensor_cores"] == kernel["name"].startswith("lora"), kernel
