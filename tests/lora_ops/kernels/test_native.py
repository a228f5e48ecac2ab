"""Compares the native CPU kernels with float64, in every build that this processor can run."""

import ctypes
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from lora_ops.kernels import selection, trials
from lora_ops.kernels.cpu import attention, decoding, linear, projection, rowwise
from lora_ops.kernels.cpu.builds import NOT_BUILT, library_path
from lora_ops.kernels.cpu.library import runnable_builds
from lora_ops.kernels.interface import REFERENCE, native_kernels
from lora_ops.kernels.rows import AttentionOptions
from lora_ops.kernels.trials import TRIALS, Case, relative_error, seeded_draw
from mlkit_core.errors import BadInput
from tests.lora_ops.kernels import cases
from tests.lora_ops.kernels.cases import CASES, SMALL, STRIDED_LAYOUTS, STRIDED_TRIALS

CPU = torch.device("cpu")
NATIVE = native_kernels()
errors = partial(cases.errors_against_float64, device=CPU)
every_trial = pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.__name__)


@pytest.fixture(params=runnable_builds())
def build(request, monkeypatch):
    """Make the kernels call each runnable build in turn."""
    loaded = ctypes.CDLL(library_path(request.param))
    for module in (attention, decoding, linear, projection, rowwise):
        monkeypatch.setattr(module, "library", lambda: loaded)
    # The matmul then runs in every build that can run it, whoever made the processor.
    monkeypatch.setattr(linear, "runnable_builds", lambda: [request.param])
    monkeypatch.setattr(linear, "IS_AMD", True)
    monkeypatch.setattr(linear, "HAS_FAST_BFLOAT16_DOT", linear.HAS_FAST_BFLOAT16_DOT and request.param == "avx512")
    monkeypatch.setattr(linear, "_native_weight_types", linear._native_weight_types.__wrapped__)


@every_trial
@pytest.mark.parametrize("case", CASES)
def test_float32(build, trial, case):
    if trial is trials.attention and case == "ones":
        case = "small"  # A lone token's gradients of q and k are zero, so they have no relative error.
    assert max(errors(NATIVE, trial, CASES[case], torch.float32)) < 1e-5


@every_trial
def test_bfloat16_is_as_good_as_pytorch(build, trial):
    ours = errors(NATIVE, trial, SMALL, torch.bfloat16)
    pytorch = errors(REFERENCE, trial, SMALL, torch.bfloat16)
    for our_error, their_error in zip(ours, pytorch, strict=True):
        assert our_error <= 2 * their_error + 1e-6


def test_the_norm_takes_a_residual_stream_in_float16(build):
    assert max(errors(NATIVE, trials.rms_norm, SMALL, torch.float16)) < 1e-3


@pytest.mark.parametrize("trial", STRIDED_TRIALS)
@pytest.mark.parametrize("layout", STRIDED_LAYOUTS)
def test_strided_inputs(build, trial, layout):
    assert max(errors(NATIVE, trial, SMALL, torch.float32, layout)) < cases.strided_tolerance(trial, layout)


@pytest.mark.slow
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shapes=st.lists(st.tuples(st.integers(2, 130), st.floats(0, 1)), min_size=1, max_size=4),
    kv_heads=st.integers(1, 3),
    heads_per_kv_head=st.integers(1, 5),
    head_dim=st.sampled_from([2, 22, 64, 80, 256]),
    window=st.sampled_from([None, 2, 7, 100]),
    cap=st.sampled_from([None, 2.0, 50.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention_with_any_sequences_prefixes_windows_and_caps(
    build, shapes, kv_heads, heads_per_kv_head, head_dim, window, cap, dtype
):
    """Each shape is a sequence's own length, and the fraction of the previous sequence that it begins with."""
    sequences = cases.rows_of(shapes, CPU)
    tokens = sequences.cu_seqlens[-1]
    options = AttentionOptions(head_dim**-0.5, window, cap)
    # The gradient of a few scores can nearly cancel, and then one rounding to bfloat16 is a large part of it.
    assume(dtype == torch.float32 or tokens > 16)

    def run(kernels, compute_dtype):
        draw = seeded_draw(CPU, compute_dtype, rounded_to=dtype)
        q = draw(tokens, kv_heads * heads_per_kv_head, head_dim)
        dout = draw(*q.shape)
        k, v = draw(tokens, 2 * kv_heads, head_dim).chunk(2, dim=1)
        out, lse = kernels.attention_forward(q, k, v, sequences, options)
        return out, lse, *kernels.attention_backward(dout, q, k, v, out, lse, sequences, options)

    tolerance = 2e-5 if dtype == torch.float32 else 1e-2
    for actual, expected in zip(run(NATIVE, dtype), run(REFERENCE, torch.float64), strict=True):
        assert relative_error(actual, expected) < tolerance


@every_trial
def test_every_run_gives_the_same_bits_and_leaves_its_inputs_alone(build, trial):
    first_run = cases.assert_inputs_are_left_unchanged(NATIVE, trial, Case(shared=60), CPU)
    second_run = cases.assert_inputs_are_left_unchanged(NATIVE, trial, Case(shared=60), CPU)
    for first, second in zip(first_run, second_run, strict=True):
        assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_trial
def test_a_nan_is_not_swallowed(build, trial, dtype):
    draw = seeded_draw(CPU, dtype)

    def draw_with_nans(*shape):
        tensor = draw(*shape)
        if tensor.ndim > 1:
            tensor[..., 0] = torch.nan
        return tensor

    results = trial(NATIVE, draw_with_nans, replace(SMALL, dropout=0.0))
    assert results[0].isnan().any()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.integers(1, 40),
    inputs=st.sampled_from([1, 7, 16, 32, 100, 576, 9000]),
    members=st.lists(st.tuples(st.integers(1, 50), st.sampled_from([0, 16, 32])), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_projections_of_any_shape_with_their_adapters(build, stored, rows, inputs, members, dtype):
    """Each member is a projection's number of outputs and its rank, which is zero if it has no adapter."""
    draw = seeded_draw(CPU, torch.float32)
    x = draw(rows, inputs).to(dtype)
    weights = [draw(outputs, inputs).to(stored) for outputs, _ in members]
    matrices_a = [draw(rank, inputs) for _, rank in members]
    matrices_b = [draw(outputs, rank) for outputs, rank in members]
    merged = [w.double() + b.double() @ a.double() for w, a, b in zip(weights, matrices_a, matrices_b, strict=True)]

    bs = [b if b.numel() else None for b in matrices_b]
    # The rows in the middle have no adapter.
    plain = slice(rows // 3, rows // 2)
    before, after = (
        projection.AdaptedRows(own, torch.cat(matrices_a), bs) for own in (slice(plain.start), slice(plain.stop, rows))
    )
    spans = [before, projection.AdaptedRows(plain), after]
    actual = projection.project(x, list(map(projection.readable, weights)), spans)
    expected = x.double() @ torch.cat(merged).T
    expected[plain] = x[plain].double() @ torch.cat(weights).double().T
    # An output can cancel to nearly nothing, so its error is measured against the size of its terms.
    terms = [w.double().abs() + b.abs() @ a.abs() for w, a, b in zip(weights, matrices_a, matrices_b, strict=True)]
    scale = x.double().abs() @ torch.cat(terms).T
    assert ((actual - expected).abs() / scale).max() < (1e-6 if dtype == torch.float32 else 4e-3)


MATMUL_DTYPES = [
    (torch.float32, torch.float32),
    (torch.float32, torch.bfloat16),
    (torch.float32, torch.float16),
    (torch.bfloat16, torch.bfloat16),
]


@pytest.mark.parametrize(("dtype", "stored"), MATMUL_DTYPES, ids=str)
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.sampled_from([1, 5, 6, 13, 40, 530]),
    inputs=st.sampled_from([1, 2, 15, 16, 33, 1024, 1025, 2049]),
    outputs=st.sampled_from([1, 8, 16, 17, 33, 64, 130]),
    x_layout=st.sampled_from([cases.contiguous, *STRIDED_LAYOUTS]),
    weight_layout=st.sampled_from([cases.contiguous, cases.transposed, cases.transposed, cases.sliced, cases.stepped]),
    total_layout=st.sampled_from([None, cases.contiguous, cases.sliced, cases.transposed]),
    sums_in_float32=st.booleans(),
)
def test_matmuls_of_any_shape_and_layout(
    build, dtype, stored, rows, inputs, outputs, x_layout, weight_layout, total_layout, sums_in_float32
):
    x = x_layout(seeded_draw(CPU, dtype), rows, inputs)
    weight = weight_layout(seeded_draw(CPU, stored), outputs, inputs)
    expected = 0.5 * x.double() @ weight.double().T
    # An output can cancel to nearly nothing, so its error is measured against the size of its terms.
    scale = x.double().abs() @ weight.double().abs().T
    total = None
    if total_layout:
        total = total_layout(seeded_draw(CPU, torch.float32 if sums_in_float32 else dtype), rows, outputs)
        expected += total
        scale += total.abs()

    actual = linear.add_linear(total, x, weight, 0.5)
    assert total is None or actual is total
    assert ((actual - expected).abs() / scale).max() < (2e-6 if dtype == torch.float32 else 8e-3)


@pytest.mark.parametrize(("dtype", "stored"), MATMUL_DTYPES, ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_matmul_reads_nothing_beside_its_operands(build, dtype, stored, is_transposed):
    def ones_among_nans(rows, columns, dtype):
        return torch.full((rows + 2, columns + 2), torch.nan, dtype=dtype)[1:-1, 1:-1].fill_(1)

    weight = ones_among_nans(37, 21, stored).T if is_transposed else ones_among_nans(21, 37, stored)
    y = linear.add_linear(None, ones_among_nans(7, 37, dtype), weight)
    assert torch.equal(y, torch.full((7, 21), 37, dtype=dtype))


@pytest.mark.skipif(runnable_builds() == ["portable"], reason="the portable build leaves matmuls to the BLAS")
def test_a_matmul_gives_the_same_bits_with_any_number_of_threads(monkeypatch):
    x = seeded_draw(CPU, torch.float32)(100, 1500)
    weight = seeded_draw(CPU, torch.bfloat16)(200, 1500)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(linear.add_linear(None, x, weight))
    assert torch.equal(*results)


def test_without_a_build_the_reference_kernels_run_and_say_so(monkeypatch):
    monkeypatch.setattr(selection, "runnable_builds", list)
    assert selection.select_kernels("auto", CPU, torch.float32) == (REFERENCE, NOT_BUILT)
    with pytest.raises(BadInput, match="not built"):
        selection.select_kernels("native", CPU, torch.float32)


@pytest.mark.parametrize(("total", "weight"), [(None, torch.ones(2, 8)[:, :4]), (torch.zeros(1, 1), torch.ones(2, 8))])
def test_the_matmul_refuses_shapes_that_do_not_match(total, weight):
    with pytest.raises(RuntimeError):
        linear.add_linear(total, torch.ones(1, 8), weight)
