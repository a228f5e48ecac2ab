"""Tests the choice of a back end, and the self-check that replaces a faulty GPU kernel."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from lora_ops.architectures.presets import PRESETS
from lora_ops.architectures.registry import describe
from lora_ops.kernels import flash_attention, selection, self_check, trials
from lora_ops.kernels.interface import GROUPS, REFERENCE, triton_kernels
from lora_ops.kernels.selection import COMMON_NEEDS, Needs, select_kernels
from lora_ops.kernels.trials import Case
from mlkit_core.errors import BadInput

pytest.importorskip("triton")

CPU = torch.device("cpu")
GPU = torch.device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    """Pretend that there is a GPU. Its self-check runs on the CPU, on the kernels that a test puts in `gpu.kernels`."""
    gpu = SimpleNamespace(name="GPU A", capability=(9, 0), kernels=REFERENCE, checks=[])
    find_mismatch = self_check.find_mismatch

    def check_on_cpu(kernels, device, dtype, group, cases):
        gpu.checks.append((group, any(case.quantized for case in cases)))
        return find_mismatch(gpu.kernels, CPU, dtype, group, cases)

    tiny = Case(tokens=9, inputs=8, outputs=8, expert_outputs=8, state_dim=4)
    monkeypatch.setattr(self_check, "CASES", [tiny])
    monkeypatch.setattr(self_check, "EXPERT_CASES", [tiny])
    monkeypatch.setattr(self_check, "NF4_CASE", replace(tiny, quantized=True))
    monkeypatch.setattr(self_check, "find_mismatch", check_on_cpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu.name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu.capability)
    uncached_select = selection._select_for_gpu.__wrapped__
    monkeypatch.setattr(selection, "_select_for_gpu", uncached_select)
    return gpu


def test_auto_takes_the_reference_kernels_for_float16_on_a_cpu():
    assert select_kernels("auto", CPU, torch.float16) == (REFERENCE, "the native kernels do not take torch.float16")


def groups_in_triton(kernels):
    return {group for group in GROUPS if not kernels.is_reference(group)}


def needs_of(preset, is_quantized=False):
    return Needs.of(describe(PRESETS[preset].config), is_quantized)


def test_auto_takes_triton_on_a_gpu_and_checks_each_gpu_once(gpu):
    for _ in range(2):
        kernels, _ = select_kernels("auto", GPU, torch.bfloat16)
        assert groups_in_triton(kernels) == COMMON_NEEDS.groups
        assert kernels.attention_forward.func is flash_attention.attention_forward
    first_checks = list(gpu.checks)
    assert sorted(group for group, _ in first_checks) == sorted([*COMMON_NEEDS.groups, "flash_attention"])
    gpu.name = "GPU B"
    select_kernels("auto", GPU, torch.bfloat16)
    assert gpu.checks == 2 * first_checks


@pytest.mark.slow
def test_a_kernel_is_checked_when_a_model_first_needs_it(gpu):
    select_kernels("auto", GPU, torch.bfloat16, needs_of("LLAMA_3_1_8B", is_quantized=True))
    gpu.checks.clear()
    for is_quantized in (False, True, False, True):
        kernels, _ = select_kernels("auto", GPU, torch.bfloat16, needs_of("QWEN_3_30B_A3B", is_quantized))
        assert "experts" in groups_in_triton(kernels)
    assert gpu.checks == [("experts", False), ("experts", True)]


@pytest.mark.parametrize(
    ("group", "faulty", "reason"),
    [
        (
            "glu",
            lambda *args: 1.001 * REFERENCE.glu_forward(*args),
            "the glu kernel differs from the reference by 1.0e-03",
        ),
        ("rope", lambda x, *_: x * torch.nan, "the rope kernel differs from the reference by inf"),
        ("rope", lambda *_: 1 / 0, "the rope kernel failed (division by zero)"),
    ],
)
def test_a_faulty_kernel_alone_is_replaced(gpu, group, faulty, reason):
    gpu.kernels = replace(REFERENCE, **{GROUPS[group][0]: faulty})
    with pytest.warns(UserWarning, match=f"not using its fast kernel for {group}"):
        selected = select_kernels("triton", GPU, torch.float32)
    assert selected.reason == f"{reason}; attention uses SDPA in float32"
    assert groups_in_triton(selected.kernels) == COMMON_NEEDS.groups - {group, "attention"}


def test_a_fault_in_tritons_attention_leaves_flash_attention_in_use(gpu):
    gpu.kernels = replace(REFERENCE, attention_forward=lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="kernel for attention:"):
        kernels, _ = select_kernels("triton", GPU, torch.bfloat16)
    assert kernels.attention_forward.func is flash_attention.attention_forward
    assert "attention" not in groups_in_triton(kernels)


def test_before_ampere_the_matmuls_are_pytorchs(gpu):
    gpu.capability = (7, 5)
    with pytest.warns(UserWarning, match="slowly.*the experts run one by one"):
        kernels, reason = select_kernels("auto", GPU, torch.float16, needs_of("QWEN_3_30B_A3B"))
    assert groups_in_triton(kernels) == {"rms_norm", "rope", "glu", "cross_entropy", "decoding"}
    assert "cuBLAS" in reason
    assert "the experts run one by one" in reason
    assert kernels.lora_glu_backward.keywords["glu_backward"] is triton_kernels().glu_backward


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(BadInput, match="--dtype float32"):
        select_kernels("triton", CPU, torch.bfloat16)


def test_without_triton(monkeypatch):
    monkeypatch.setattr(selection.importlib.util, "find_spec", lambda name: None)
    assert select_kernels("auto", GPU, torch.float16) == (REFERENCE, "Triton is not installed")
    with pytest.raises(BadInput, match="not installed"):
        select_kernels("triton", GPU, torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", self_check.TOLERANCE, ids=str)
@pytest.mark.exhaustive
def test_the_checks_tolerance_admits_correct_kernels(dtype):
    for trial in trials.TRIALS:
        cases = self_check.cases_for(trial.__name__, with_nf4_experts=True)
        assert self_check.find_mismatch(REFERENCE, CPU, dtype, trial.__name__, cases) is None


def test_the_check_can_run_within_an_evaluation():
    with torch.inference_mode():
        assert self_check.find_mismatch(REFERENCE, CPU, torch.float32, "delta_rule", [Case(state_dim=4)]) is None


def test_the_check_reaches_every_rank_tile_of_every_lora_kernel(monkeypatch):
    import triton

    from lora_ops.kernels.triton.lora import RANK_TILES

    launched = set()

    def record(kernel, *args, **options):
        launched.add((kernel.__name__, options.get("RANK"), options.get("DROPOUT")))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    for case in self_check.CASES:
        trials.lora(triton_kernels(), lambda *shape: torch.empty(shape, device="meta"), case)

    with_dropout_option = product(["_forward_a", "_backward_a", "_glu_backward_a"], RANK_TILES, [False, True])
    without_dropout_option = product(["_forward_b", "_backward_b"], RANK_TILES, [None])
    assert {*with_dropout_option, *without_dropout_option} - launched == set()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", self_check.TOLERANCE, ids=str)
def test_this_gpu_passes(dtype):
    capability = None if torch.version.hip else torch.cuda.get_device_capability()
    groups = {trial.__name__ for trial in trials.TRIALS} - selection.slow_in_triton(capability, dtype).keys()
    assert self_check.gpu_mismatches(GPU, dtype, [*groups, "flash_attention"], with_nf4_experts=True) == {}
