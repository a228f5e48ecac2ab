"""The shapes and layouts that every back end's kernels are compared with float64 on."""

from dataclasses import replace

import torch

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.trials import Case, relative_error, seeded_draw
from tests.models import DEVICE

SMALL = Case(tokens=35, inputs=131, outputs=150, rank=5, heads=3, kv_heads=1, head_dim=16, dropout=0.2, cap=3.0)
CASES = {
    "small": SMALL,
    "ones": Case(tokens=1, inputs=3, outputs=1, rank=1, heads=1, kv_heads=1, head_dim=2),
    "long": replace(SMALL, tokens=261, inputs=9, outputs=20, dropout=0.0, cap=None, window=7),
    "wide": replace(SMALL, tokens=3, inputs=2100, outputs=2100, rank=70, heads=9, head_dim=132),
    "gemma": replace(SMALL, tokens=4, head_dim=512, norm_offset=1.0, activation=Activation("gelu_pytorch_tanh")),
    "partial": replace(SMALL, tokens=4, head_dim=256, rotary_share=0.25, logit_scale=0.25),
    "clamped": replace(SMALL, activation=Activation("silu", 1.702, 1.0, 1.0)),
}
LAYOUTS = {
    "sliced": lambda draw: lambda *shape: draw(*shape[:-1], shape[-1] + 3)[..., 1:-2],
    "stepped": lambda draw: lambda *shape: draw(*shape[:-1], 2 * shape[-1])[..., ::2],
    "transposed": lambda draw: lambda *shape: draw(*shape[::-1]).permute(*reversed(range(len(shape)))),
    "expanded rows": lambda draw: lambda *shape: draw(1, *shape[1:]).expand(shape),
    "expanded columns": lambda draw: lambda *shape: draw(*shape[:-1], 1).expand(shape),
}


def errors(kernels, trial, case, dtype, layout=lambda draw: draw, device=DEVICE):
    expected = trial(REFERENCE, layout(seeded_draw(torch.device("cpu"), torch.float64, rounded_to=dtype)), case)
    actual = trial(kernels, layout(seeded_draw(device, dtype)), case)
    return [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
