"""Lists the shapes and memory layouts on which every back end's kernels are compared with float64."""

from dataclasses import replace
from functools import partial

import torch

from lora_ops.architectures.spec import Activation
from lora_ops.kernels import trials
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.rows import Rows
from lora_ops.kernels.trials import Case, relative_error, seeded_draw
from tests.models import DEVICE

SMALL = Case(
    state_dim=6,
    tokens=35,
    inputs=131,
    outputs=150,
    rank=5,
    heads=3,
    kv_heads=1,
    head_dim=16,
    dropout=0.2,
    cap=3.0,
    expert_outputs=70,
)
CASES = {
    "small": SMALL,
    "ones": Case(tokens=1, inputs=3, outputs=1, rank=1, heads=1, kv_heads=1, head_dim=2),
    "long": replace(SMALL, tokens=261, inputs=9, expert_outputs=20, outputs=20, dropout=0.0, cap=None, window=7),
    "wide": replace(SMALL, tokens=3, inputs=2100, outputs=2100, expert_outputs=9, rank=70, heads=9, head_dim=132),
    "gemma": replace(SMALL, tokens=4, head_dim=512, norm_offset=1.0, activation=Activation("gelu_pytorch_tanh")),
    "partial": replace(SMALL, tokens=4, head_dim=256, rotary_fraction=0.25, logit_scale=0.25),
    "nf4": replace(SMALL, tokens=80, inputs=192, expert_outputs=140, experts=3, quantized=True),
    "nf4 in odd blocks": replace(SMALL, tokens=5, inputs=70, expert_outputs=33, quantized=True),
    "narrow weights": replace(SMALL, weight_dtype=torch.bfloat16),
    "clamped": replace(SMALL, activation=Activation("silu", alpha=1.702, limit=1.0, up_offset=1.0)),
}


def rows_of(shapes, device):
    """Pack sequences, given each one's own length and the fraction of the previous one that it begins with."""
    shared = []
    previous_length = 0
    for length, shared_fraction in shapes:
        shared.append(int(shared_fraction * previous_length))
        previous_length = shared[-1] + length
    return Rows(tuple(length for length, _ in shapes), device, tuple(shared) if any(shared) else ())


def contiguous(draw, *shape):
    return draw(*shape)


def sliced(draw, *shape):
    return draw(*shape[:-1], shape[-1] + 3)[..., 1:-2]


def stepped(draw, *shape):
    return draw(*shape[:-1], 2 * shape[-1])[..., ::2]


def transposed(draw, *shape):
    return draw(*shape[::-1]).permute(*reversed(range(len(shape))))


def expanded_rows(draw, *shape):
    return draw(1, *shape[1:]).expand(shape)


def expanded_columns(draw, *shape):
    return draw(*shape[:-1], 1).expand(shape)


STRIDED_LAYOUTS = [sliced, stepped, transposed, expanded_rows, expanded_columns]
"""Each of these draws a tensor of the given shape that is not contiguous."""
STRIDED_TRIALS = [trials.lora, trials.rms_norm, trials.rope, trials.glu, trials.experts, trials.convolution]
"""The other trials make their inputs contiguous."""


def strided_tolerance(trial, layout):
    """Return the float32 error to allow. With all columns alike, the norm's gradient is a near cancellation."""
    if trial is trials.rms_norm and layout is expanded_columns:
        return 1e-3
    return 1e-5


def errors_against_float64(kernels, trial, case, dtype, layout=contiguous, device=DEVICE):
    """Return the relative error of each of a trial's results, against the reference kernels in float64."""
    float64_draw = seeded_draw(torch.device("cpu"), torch.float64, rounded_to=dtype)
    expected = trial(REFERENCE, partial(layout, float64_draw), case)
    actual = trial(kernels, partial(layout, seeded_draw(device, dtype)), case)
    return [relative_error(*pair) for pair in zip(actual, expected, strict=True)]


def assert_inputs_are_left_unchanged(kernels, trial, case, device):
    """Run a trial in float32, check that it changed none of the tensors that it drew, and return its results."""
    draw = seeded_draw(device, torch.float32)
    tensors_and_copies = []

    def draw_and_remember(*shape):
        tensor = draw(*shape)
        tensors_and_copies.append((tensor, tensor.clone()))
        return tensor

    results = trial(kernels, draw_and_remember, case)
    for tensor, copy in tensors_and_copies:
        assert torch.equal(tensor, copy)
    return results
