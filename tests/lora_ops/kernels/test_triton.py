"""The Triton kernels against float64: on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_ops.kernels import trials
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.interface import REFERENCE, triton_kernels
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.selection import select_kernels
from lora_ops.kernels.trials import TRIALS, Case, relative_error, seeded_draw
from tests.lora_ops.kernels.cases import CASES, LAYOUTS, SMALL, errors
from tests.models import DEVICE

pytest.importorskip("triton")

TRITON = triton_kernels() if DEVICE.type == "cuda" else select_kernels("triton", DEVICE, torch.float32).kernels
# Attention has no Triton kernel. test_reference.py checks its FlashAttention branch where there is no GPU.
OWN_TRIALS = [trial for trial in TRIALS if trial is not trials.attention]
# The interpreter gets bfloat16 matmuls wrong.
HALF_DTYPES = [torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
every_trial = pytest.mark.parametrize("trial", OWN_TRIALS, ids=lambda trial: trial.__name__)


@every_trial
@pytest.mark.parametrize("case", CASES)
def test_float32(trial, case):
    assert max(errors(TRITON, trial, CASES[case], torch.float32)) < 1e-5


@every_trial
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_16_bits_are_as_good_as_pytorch(trial, dtype):
    ours, pytorch = (errors(kernels, trial, SMALL, dtype) for kernels in (TRITON, REFERENCE))
    for our_error, their_error in zip(ours, pytorch, strict=True):
        assert our_error <= 2 * their_error + 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("options", [{}, {"window": 48, "shared": 90}, {"shared": 90, "sinks": True}], ids=str)
def test_flash_attention_is_as_good_as_pytorch(options, head_dim, dtype):
    case = Case(head_dim=head_dim, **options)
    ours, pytorch = (errors(kernels, trials.attention, case, dtype) for kernels in (TRITON, REFERENCE))
    assert max(ours) <= 2 * max(pytorch)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="each new shape is a compilation")
@settings(max_examples=15)
@given(
    st.builds(
        Case,
        tokens=st.integers(2, 70),
        inputs=st.integers(3, 260),
        outputs=st.integers(1, 260),
        rank=st.integers(1, 80),
        heads=st.integers(1, 9),
        head_dim=st.sampled_from([4, 6, 22]),
        dropout=st.sampled_from([0.0, 0.1, 0.6]),
        cap=st.sampled_from([None, 5.0]),
    )
)
def test_odd_shapes(case):
    for trial in OWN_TRIALS:
        assert max(errors(TRITON, trial, case, torch.float32)) < 1e-5, trial.__name__


@pytest.mark.parametrize("trial", [trials.lora, trials.rms_norm, trials.rope, trials.glu], ids=lambda t: t.__name__)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(trial, layout):
    # With every column alike, the norm's gradient is a difference of nearly equal terms.
    tolerance = 1e-3 if (trial, layout) == (trials.rms_norm, "expanded columns") else 1e-5
    for kernels in (TRITON, REFERENCE):
        assert max(errors(kernels, trial, SMALL, torch.float32, LAYOUTS[layout])) < tolerance


@every_trial
def test_inputs_are_left_unchanged(trial):
    draw, drawn = seeded_draw(DEVICE, torch.float32), []

    def remembering(*shape):
        tensor = draw(*shape)
        drawn.append((tensor, tensor.clone()))
        return tensor

    for kernels in (TRITON, REFERENCE):
        trial(kernels, remembering, SMALL)
    assert all(torch.equal(*pair) for pair in drawn)


def run_all_on(kernels, x, y):
    """Every kernel, with `x` and `y` (tokens, width) as its wide operands. Returns the last rows of the results."""
    draw, (tokens, width) = seeded_draw(DEVICE, x.dtype), x.shape
    a, b, weight = draw(16, width) / 16, draw(width, 16) / 16, draw(width)
    angles = draw(width // 4).float().expand(tokens, -1)
    da, db = (torch.zeros(m.shape, device=DEVICE) for m in (a, b))
    dropout = Dropout(0.25, seed=3, first_row=2**20 - tokens)
    state = SoftmaxState.start(x, entropy=False)

    def results():
        yield kernels.rms_norm_forward(x, weight, 0.0, 1e-5, x.dtype)
        yield kernels.rms_norm_backward(y, x, weight, 0.0, 1e-5, y)
        yield kernels.rope(x.unflatten(1, (2, -1)), angles.cos(), angles.sin(), False)
        yield kernels.glu_forward(x, y, trials.SWIGLU)
        yield from kernels.glu_backward(y, x, y, trials.SWIGLU)
        u, ys = kernels.lora_forward(x, a, [b], 1.0, dropout)
        yield from (u, ys.pop())
        yield (du := kernels.lora_backward_b([y], u, [b], 1.0, [db]))
        yield kernels.lora_backward_a(du, x, a, dropout, da, y, True)
        yield from kernels.lora_glu_backward(du, x, x, trials.SWIGLU, a, dropout, da, y)
        kernels.softmax_tile(x, torch.ones(tokens, dtype=torch.long, device=DEVICE), 1.0, None, state)
        yield from (x, state.sum_exp)

    return [result[-2:].clone() for result in results()]


def assert_last_rows_match_the_reference(x, y):
    expected = run_all_on(REFERENCE, x[-2:].clone(), y[-2:].clone())
    for actual, wanted in zip(run_all_on(TRITON, x, y), expected, strict=True):
        assert relative_error(actual, wanted) < 5e-3


def test_offsets_past_32_bits():
    # Rows 2^30 elements apart: only the pages that are touched take memory.
    memory = torch.empty(3 * 2**30 + 64, dtype=torch.float16, device=DEVICE)
    x, y = (memory.as_strided((4, 32), (2**30, 1), offset) for offset in (0, 32))
    draw = seeded_draw(DEVICE, torch.float16)
    assert_last_rows_match_the_reference(x.copy_(draw(4, 32)), y.copy_(draw(4, 32)))


@pytest.mark.gpu
def test_tensors_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    assert_last_rows_match_the_reference(
        *(torch.randn(2**19 + 8, 4096, dtype=torch.float16, device=DEVICE) for _ in range(2))
    )
