"""Runs flash-linear-attention's own kernels behind mlkit's wrapper, and compares them with the reference in float64.

Without a GPU they run in Triton's interpreter, each in the first of its configurations.
"""

import inspect

import pytest
import torch

from lora_ops.kernels import flash_linear_attention, trials
from lora_ops.kernels.interface import triton_kernels
from lora_ops.kernels.rows import Rows
from lora_ops.kernels.self_check import TOLERANCE
from lora_ops.kernels.trials import Case
from tests.lora_ops.kernels.cases import errors_against_float64
from tests.models import DEVICE

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")]


def range_of_tensors(*bounds):
    """Count in Triton's scalars, as a compiled loop does. The interpreter counts in Python's, which have no `to`."""
    return (triton.language.full((), index, triton.language.int32) for index in range(*bounds))


@pytest.fixture
def kernels(monkeypatch):
    if DEVICE.type == "cuda":
        return triton_kernels()
    from fla.ops.common import chunk_delta_h

    from benchmarks.tracing import run_first_config
    from lora_ops.kernels.triton.interpreter import interpreted

    monkeypatch.setattr(triton.runtime.Autotuner, "run", run_first_config)
    monkeypatch.setattr(chunk_delta_h, "range", range_of_tensors, raising=False)
    return triton_kernels().wrapped(interpreted)


@pytest.mark.exhaustive
def test_joined_sequences_and_given_states(kernels, monkeypatch):
    # Of the three sequences, which have 50, 25 and 75 tokens, the first two are joined.
    monkeypatch.setattr(flash_linear_attention, "MIN_JOINED_TOKENS", 64)
    monkeypatch.setattr(flash_linear_attention, "_layout_of", inspect.unwrap(flash_linear_attention._layout_of))
    case = Case(tokens=150, heads=2, kv_heads=1, state_dim=128 if DEVICE.type == "cuda" else 16)
    errors = errors_against_float64(kernels, trials.delta_rule, case, torch.float16)
    assert max(errors) < TOLERANCE[torch.float16], errors


def test_a_layout_that_an_evaluation_cached_can_be_saved_for_a_backward_pass():
    with torch.inference_mode():
        layout = flash_linear_attention._layout_of(Rows((3, 5), DEVICE), may_join=True)
    assert not any(tensor.is_inference() for tensor in layout)


@pytest.mark.parametrize(
    ("capability", "version", "runs"), [((9, 0), "3.6.0", False), ((9, 0), "3.7.1", True), ((8, 0), "3.6.0", True)]
)
def test_on_hopper_the_library_needs_a_recent_triton(monkeypatch, capability, version, runs):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(triton, "__version__", version)
    assert flash_linear_attention.runs_here() == runs
