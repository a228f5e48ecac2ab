"""Compares the Triton kernels with float64, on the GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_ops.kernels import trials
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.interface import REFERENCE, triton_kernels
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.rows import AttentionOptions
from lora_ops.kernels.selection import select_kernels
from lora_ops.kernels.trials import TRIALS, Case, relative_error, seeded_draw
from lora_ops.memory.tiling import round_up
from tests.lora_ops.kernels.cases import (
    CASES,
    SMALL,
    STRIDED_LAYOUTS,
    STRIDED_TRIALS,
    assert_inputs_are_left_unchanged,
    errors_against_float64,
    rows_of,
    strided_tolerance,
)
from tests.models import DEVICE

pytest.importorskip("triton")

TRITON = triton_kernels() if DEVICE.type == "cuda" else select_kernels("triton", DEVICE, torch.float32).kernels
# The delta rule is flash-linear-attention's, and has a file of its own.
TRITON_TRIALS = [trial for trial in TRIALS if trial is not trials.delta_rule]
# The interpreter gets bfloat16 matmuls wrong.
HALF_DTYPES = [torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
every_trial = pytest.mark.parametrize("trial", TRITON_TRIALS, ids=lambda trial: trial.__name__)


# The interpreter is slow, so `make test-fast` runs only one case.
@every_trial
@pytest.mark.parametrize(
    "case", [case if case == "small" else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_float32(trial, case):
    if trial is trials.attention and case == "ones":
        pytest.skip("a lone token's gradients of q and k are zero, so they have no relative error")
    assert max(errors_against_float64(TRITON, trial, CASES[case], torch.float32)) < 1e-5


@pytest.mark.slow
@every_trial
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_16_bits_are_as_good_as_pytorch(trial, dtype):
    ours = errors_against_float64(TRITON, trial, SMALL, dtype)
    pytorch = errors_against_float64(REFERENCE, trial, SMALL, dtype)
    for our_error, their_error in zip(ours, pytorch, strict=True):
        assert our_error <= 2 * their_error + 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantized": True}, {"weight_dtype": torch.float32}], ids=str)
def test_the_experts_pipelined_matmul_repeats_to_the_bit(options):
    case = trials.Case(tokens=4096, inputs=4096, expert_outputs=1024, **options)
    first, *repeats = (trials.experts(TRITON, seeded_draw(DEVICE, torch.float16), case) for _ in range(4))
    for repeat in repeats:
        assert all(map(torch.equal, repeat, first))


@pytest.mark.slow
@settings(max_examples=20)
@given(
    shapes=st.lists(st.tuples(st.integers(2, 40), st.floats(0, 1)), min_size=1, max_size=5),
    window=st.none() | st.integers(2, 30),
    softcap=st.sampled_from([None, 2.0]),
    has_sinks=st.booleans(),
)
@pytest.mark.exhaustive
def test_attention_over_any_tree_of_prefixes(shapes, window, softcap, has_sinks):
    """Each shape is a sequence's own length, and the fraction of the previous sequence that it begins with."""
    from lora_ops.kernels.triton import attention

    def run(kernels, device, dtype):
        sequences = rows_of(shapes, device)
        draw = seeded_draw(device, dtype, rounded_to=torch.float32)
        q, dout = draw(2, sequences.cu_seqlens[-1], 2, 8)
        k, v = draw(len(q), 2, 8).chunk(2, dim=1)
        options = AttentionOptions(0.3, window, softcap, draw(2) if has_sinks else None)
        out, lse = kernels.attention_forward(q, k, v, sequences, options)
        return out, *kernels.attention_backward(dout, q, k, v, out, lse, sequences, options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "QUERY_TILE", attention.Tile(32, 16, 16, 16))
        patch.setattr(attention, "KEY_TILE", attention.Tile(32, 16, 16, 16))
        patch.setattr(attention, "_layout_of", attention._layout_of.__wrapped__)
        actual = run(TRITON, DEVICE, torch.float32)
    assert max(map(relative_error, actual, run(REFERENCE, torch.device("cpu"), torch.float64))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256, 512])
@pytest.mark.parametrize(
    "options", [{}, {"window": 48, "shared": 90}, {"shared": 90, "sinks": True}, {"cap": 3.0}], ids=str
)
def test_attention_on_a_gpu_is_as_good_as_pytorch(options, head_dim, dtype):
    case = Case(head_dim=head_dim, **options)
    ours = errors_against_float64(TRITON.with_flash_attention(), trials.attention, case, dtype)
    pytorch = errors_against_float64(REFERENCE, trials.attention, case, dtype)
    assert max(ours) <= 2 * max(pytorch)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(DEVICE.type == "cuda", reason="each new shape is a compilation")
@settings(max_examples=15)
@given(
    st.builds(
        Case,
        tokens=st.integers(2, 70),
        inputs=st.integers(3, 260),
        outputs=st.integers(3, 260),  # A lone output can cancel to nearly nothing, and has no relative error then.
        rank=st.integers(1, 80),
        heads=st.integers(1, 9),
        kv_heads=st.integers(1, 3),
        head_dim=st.sampled_from([4, 6, 22]),
        dropout=st.sampled_from([0.0, 0.1, 0.6]),
        cap=st.sampled_from([None, 5.0]),
    )
)
def test_odd_shapes(case):
    case = replace(case, heads=round_up(case.heads, case.kv_heads))
    for trial in TRITON_TRIALS:
        assert max(errors_against_float64(TRITON, trial, case, torch.float32)) < 1e-5, trial.__name__


@pytest.mark.slow
@pytest.mark.parametrize("trial", STRIDED_TRIALS)
@pytest.mark.parametrize("layout", STRIDED_LAYOUTS)
@pytest.mark.exhaustive
def test_strided_inputs(trial, layout):
    for kernels in (TRITON, REFERENCE):
        errors = errors_against_float64(kernels, trial, SMALL, torch.float32, layout)
        assert max(errors) < strided_tolerance(trial, layout)


@pytest.mark.slow
@every_trial
def test_inputs_are_left_unchanged(trial):
    for kernels in (TRITON, REFERENCE):
        assert_inputs_are_left_unchanged(kernels, trial, SMALL, DEVICE)


def last_rows_of_every_kernel(kernels, x, y):
    """Run every kernel on `x` and `y` (tokens, width), and return the last two rows of each result."""
    draw = seeded_draw(DEVICE, x.dtype)
    tokens, width = x.shape
    a = draw(16, width) / 16
    b = draw(width, 16) / 16
    weight = draw(width)
    angles = draw(width // 4).float().expand(tokens, -1)
    da = torch.zeros(a.shape, device=DEVICE)
    db = torch.zeros(b.shape, device=DEVICE)
    dropout = Dropout(0.25, seed=3, first_row=2**20 - tokens)
    state = SoftmaxState.start(x, entropy=False)

    def results():
        """Yield the results one at a time, since each may take gigabytes."""
        yield kernels.rms_norm_forward(x, weight, 0.0, 1e-5, x.dtype)
        yield kernels.rms_norm_backward(y, x, weight, 0.0, 1e-5, y)
        yield kernels.rope(x.unflatten(1, (2, -1)), angles.cos(), angles.sin(), False)
        yield kernels.glu_forward(x, y, trials.SWIGLU)
        yield from kernels.glu_backward(y, x, y, trials.SWIGLU)
        u, ys = kernels.lora_forward(x, a, [b], 1.0, dropout)
        yield from (u, ys.pop())
        du = kernels.lora_backward_b([y], u, [b], 1.0, [db])
        yield du
        yield kernels.lora_backward_a(du, x, a, dropout, da, y, True)
        yield from kernels.lora_glu_backward(du, x, x, trials.SWIGLU, a, dropout, da, y)
        kernels.softmax_tile(x, torch.ones(tokens, dtype=torch.long, device=DEVICE), 1.0, None, state)
        yield from (x, state.sum_exp)

    return [result[-2:].clone() for result in results()]


def assert_last_rows_match_the_reference(x, y):
    expected = last_rows_of_every_kernel(REFERENCE, x[-2:].clone(), y[-2:].clone())
    for actual, wanted in zip(last_rows_of_every_kernel(TRITON, x, y), expected, strict=True):
        assert relative_error(actual, wanted) < 5e-3


@pytest.mark.slow
def test_offsets_past_32_bits():
    # The rows are 2^30 elements apart. Only the pages that are touched take memory.
    memory = torch.empty(3 * 2**30 + 64, dtype=torch.float16, device=DEVICE)
    x, y = (memory.as_strided((4, 32), (2**30, 1), offset) for offset in (0, 32))
    draw = seeded_draw(DEVICE, torch.float16)
    assert_last_rows_match_the_reference(x.copy_(draw(4, 32)), y.copy_(draw(4, 32)))


@pytest.mark.gpu
def test_tensors_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    x = torch.randn(2**19 + 8, 4096, dtype=torch.float16, device=DEVICE)
    y = torch.randn_like(x)
    assert_last_rows_match_the_reference(x, y)
