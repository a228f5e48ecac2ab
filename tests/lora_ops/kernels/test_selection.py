from dataclasses import replace

import pytest
import torch

from lora_ops.kernels import attention_flash, selection, self_check
from lora_ops.kernels.attention import Rows
from lora_ops.kernels.interface import TWINS
from lora_ops.kernels.selection import select_kernels
from lora_ops.kernels.trials import Case
from mlkit_core.errors import BadInput

pytest.importorskip("triton")

CPU, GPU = torch.device("cpu"), torch.device("cuda")
WRONG = replace(TWINS, swiglu_forward=lambda gate, up: 1.001 * TWINS.swiglu_forward(gate, up))


@pytest.fixture
def card(monkeypatch):
    """A pretend card: the check runs on the CPU, on whichever kernels the test puts in `card.kernels`."""

    class Card:
        name, kernels, checks = "Card A", TWINS, 0

    def check(kernels, device, dtype, find=self_check.find_mismatch):
        Card.checks += 1
        return find(Card.kernels, CPU, dtype)

    monkeypatch.setattr(self_check, "CASES", [Case(tokens=9, inputs=8, outputs=8)])
    monkeypatch.setattr(self_check, "find_mismatch", check)
    monkeypatch.setattr(self_check, "_card_name", lambda device: Card.name)
    monkeypatch.setattr(selection, "gpu_mismatch", self_check.gpu_mismatch.__wrapped__)
    return Card


def test_auto_takes_the_twins_on_a_cpu():
    assert select_kernels("auto", CPU, torch.float32) == (TWINS, "Triton needs a GPU")


def test_auto_takes_triton_on_a_gpu_and_checks_each_card_once(card):
    for _ in range(2):
        assert select_kernels("auto", GPU, torch.float32).kernels.name == "triton"
    assert card.checks == 1
    card.name = "Card B"
    select_kernels("auto", GPU, torch.float32)
    assert card.checks == 2


@pytest.mark.parametrize(
    ("kernels", "reason"),
    [
        (WRONG, "the swiglu kernel differs from its twin by 1.0e-03"),
        (replace(TWINS, rotate=lambda x, *_: x * torch.nan), "the rope kernel differs from its twin by inf"),
        (replace(TWINS, rotate=lambda *_: 1 / 0), "the rope kernel failed (division by zero)"),
    ],
)
def test_a_mismatch_warns_and_uses_the_twins(card, kernels, reason):
    card.kernels = kernels
    with pytest.warns(UserWarning, match="using its PyTorch kernels"):
        assert select_kernels("triton", GPU, torch.float32) == (TWINS, reason)


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(BadInput, match="--dtype float32"):
        select_kernels("triton", CPU, torch.bfloat16)


def test_without_triton(monkeypatch):
    monkeypatch.setattr(selection.importlib.util, "find_spec", lambda name: None)
    assert select_kernels("auto", GPU, torch.float16) == (TWINS, "Triton is not installed")
    with pytest.raises(BadInput, match="not installed"):
        select_kernels("triton", GPU, torch.float16)


@pytest.mark.parametrize("window", [None, 3])
def test_flash_attention_is_called_as_this_pytorch_declares_it(monkeypatch, window):
    monkeypatch.setattr(attention_flash, "_applies", lambda q: True)
    q, k = (torch.empty(7, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    rows = Rows((3, 4), q.device)
    out, lse = attention_flash.attention_forward(q, k, k, rows, window)
    gradients = attention_flash.attention_backward(out, q, k, k, out, lse, rows, window)
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, k.shape]


@pytest.mark.parametrize("dtype", self_check.TOLERANCE, ids=str)
def test_the_checks_tolerance_admits_correct_kernels(dtype):
    assert self_check.find_mismatch(TWINS, CPU, dtype) is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", self_check.TOLERANCE, ids=str)
def test_this_card_passes(dtype):
    assert self_check.gpu_mismatch(GPU, dtype) is None
