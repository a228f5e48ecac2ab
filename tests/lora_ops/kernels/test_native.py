"""The native CPU kernels against float64, in every build that this processor can run."""

import ctypes
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from lora_ops.kernels import selection, trials
from lora_ops.kernels.cpu import attention, rowwise
from lora_ops.kernels.cpu.builds import NOT_BUILT, library_path
from lora_ops.kernels.cpu.library import runnable_builds
from lora_ops.kernels.interface import REFERENCE, native_kernels
from lora_ops.kernels.rows import AttentionOptions, Rows
from lora_ops.kernels.trials import TRIALS, Case, relative_error, seeded_draw
from mlkit_core.errors import BadInput
from tests.lora_ops.kernels import cases
from tests.lora_ops.kernels.cases import CASES, LAYOUTS, SMALL

CPU, NATIVE = torch.device("cpu"), native_kernels()
errors = partial(cases.errors, device=CPU)
every_trial = pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.__name__)


@pytest.fixture(params=runnable_builds())
def build(request, monkeypatch):
    loaded = ctypes.CDLL(library_path(request.param))
    for module in (attention, rowwise):
        monkeypatch.setattr(module, "library", lambda: loaded)


@every_trial
@pytest.mark.parametrize("case", CASES)
def test_float32(build, trial, case):
    if (trial, case) == (trials.attention, "ones"):  # a lone token's gradients of q and k are zero, so have no scale
        case = "small"
    assert max(errors(NATIVE, trial, CASES[case], torch.float32)) < 1e-5


@every_trial
def test_bfloat16_is_as_good_as_pytorch(build, trial):
    ours, pytorch = (errors(kernels, trial, SMALL, torch.bfloat16) for kernels in (NATIVE, REFERENCE))
    for our_error, their_error in zip(ours, pytorch, strict=True):
        assert our_error <= 2 * their_error + 1e-6


def test_the_norm_takes_a_residual_stream_in_float16(build):
    assert max(errors(NATIVE, trials.rms_norm, SMALL, torch.float16)) < 1e-3


@pytest.mark.parametrize("trial", [trials.lora, trials.rms_norm, trials.rope, trials.glu], ids=lambda t: t.__name__)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(build, trial, layout):
    tolerance = 1e-3 if (trial, layout) == (trials.rms_norm, "expanded columns") else 1e-5
    assert max(errors(NATIVE, trial, SMALL, torch.float32, LAYOUTS[layout])) < tolerance


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(st.integers(2, 130), st.floats(0, 1)), min_size=1, max_size=4),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 5)),
    dim=st.sampled_from([2, 22, 64, 80, 256]),
    window=st.sampled_from([None, 2, 7, 100]),
    cap=st.sampled_from([None, 2.0, 50.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention_with_any_rows_prefixes_windows_and_caps(build, rows, heads, dim, window, cap, dtype):
    shared, before = [], 0
    for length, share in rows:
        shared.append(int(share * before))
        before = shared[-1] + length
    layout = Rows(tuple(length for length, _ in rows), CPU, tuple(shared))
    options = AttentionOptions(dim**-0.5, window, cap)
    # The gradient of a few scores can nearly cancel, and then one rounding to bfloat16 is a large share of it.
    assume(dtype == torch.float32 or layout.cu_seqlens[-1] > 16)

    def run(kernels, computes_in):
        draw, tokens = seeded_draw(CPU, computes_in, dtype), layout.cu_seqlens[-1]
        q, dout = (draw(tokens, heads[0] * heads[1], dim) for _ in range(2))
        k, v = draw(tokens, 2 * heads[0], dim).chunk(2, dim=1)
        out, lse = kernels.attention_forward(q, k, v, layout, options)
        return out, lse, *kernels.attention_backward(dout, q, k, v, out, lse, layout, options)

    bound = 2e-5 if dtype == torch.float32 else 1e-2
    assert max(map(relative_error, run(NATIVE, dtype), run(REFERENCE, torch.float64))) < bound


@every_trial
def test_every_run_gives_the_same_bits_and_leaves_its_inputs_alone(build, trial):
    def run():
        draw, drawn = seeded_draw(CPU, torch.float32), []
        results = trial(NATIVE, lambda *shape: drawn.append(draw(*shape)) or drawn[-1], Case(shared=60))
        again = seeded_draw(CPU, torch.float32)
        assert all(torch.equal(each, again(*each.shape)) for each in drawn)
        return results

    assert all(map(torch.equal, run(), run()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_trial
def test_a_nan_is_not_swallowed(build, trial, dtype):
    def poisoned(*shape):
        return draw(*shape).index_fill_(-1, torch.tensor([0]), torch.nan) if len(shape) > 1 else draw(*shape)

    draw = seeded_draw(CPU, dtype)
    assert trial(NATIVE, poisoned, replace(SMALL, dropout=0.0))[0].isnan().any()


def test_without_a_build_the_reference_kernels_run_and_say_so(monkeypatch):
    monkeypatch.setattr(selection, "runnable_builds", list)
    assert selection.select_kernels("auto", CPU, torch.float32) == (REFERENCE, NOT_BUILT)
    with pytest.raises(BadInput, match="not built"):
        selection.select_kernels("native", CPU, torch.float32)
