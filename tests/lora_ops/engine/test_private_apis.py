"""Checks each private API of another library that the engine uses, so that a release which changes one is noticed."""

import sys

import pytest
import torch
from torch import nn

from lora_ops.engine import private_apis
from lora_ops.engine.meter import measuring_peak
from tests.models import EXPERTS, FAMILIES, tiny_config, tiny_model


def test_the_effect_of_each_operator_is_told():
    effects = []
    x = torch.ones(2, 3)
    with torch.inference_mode(), private_apis.OperatorObserver(lambda call, effect, result: effects.append(effect)):
        x.new_empty(4)
        x.reshape(6)
        x.add_(1)
        x.t().reshape(6)
    assert effects == ["allocates", "views", "writes", "views", "computes"]


def test_tensors_are_copied_added_and_zeroed_together():
    targets = [torch.empty(2, dtype=torch.bfloat16), torch.empty(1, dtype=torch.bfloat16)]

    private_apis.copy_each(targets, [torch.tensor([1.0, 2.0]), torch.tensor([3.0])])
    assert torch.cat(targets).tolist() == [1, 2, 3]

    private_apis.add_each(targets, torch.ones(3, dtype=torch.bfloat16).split([2, 1]))
    assert torch.cat(targets).tolist() == [2, 3, 4]

    private_apis.zero_each(targets)
    assert torch.cat(targets).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "method", ["register_forward_pre_hook", "register_forward_hook", "register_full_backward_hook"]
)
def test_a_registered_hook_is_found(method):
    module = nn.Identity()
    assert not any(private_apis.hook_dicts_of([module]))
    handle = getattr(module, method)(print)
    assert {handle.id: print} in private_apis.hook_dicts_of([module])


def test_a_modules_own_members_are_found():
    norm = nn.BatchNorm1d(2)
    parent = nn.ModuleDict({"norm": norm})
    assert list(private_apis.children_of([parent, norm])) == [norm]
    assert private_apis.has_child(parent, "norm")
    assert not private_apis.has_child(norm, "weight")

    found = [id(tensor) for tensor in private_apis.own_tensors_of([parent, norm])]
    assert found == [id(tensor) for tensor in (*norm.parameters(), *norm.buffers())]


def test_children_are_replaced_only_within_the_block():
    original = nn.Identity()
    replacement = nn.ReLU()
    layers = nn.ModuleList([original])
    with private_apis.replacing_children(layers, {"0": replacement}):
        assert list(layers) == [replacement]
    assert list(layers) == [original]


def test_accelerates_hook_is_found():
    hooks = pytest.importorskip("accelerate.hooks")
    module = nn.Identity()
    assert private_apis.accelerate_hook(module) is None
    hook = hooks.ModelHook()
    hooks.add_hook_to_module(module, hook)
    assert private_apis.accelerate_hook(module) is hook


def test_eager_implementations_are_used_only_within_the_block():
    config = tiny_config("qwen3_moe", attn_implementation="sdpa", experts_implementation="grouped_mm", **EXPERTS)
    with private_apis.using_eager_implementations(config):
        assert config._attn_implementation == "eager"
        assert config._experts_implementation == "eager"
    assert config._attn_implementation == "sdpa"
    assert config._experts_implementation == "grouped_mm"


def test_the_profiler_skips_operators_only_within_the_block(monkeypatch):
    monkeypatch.setenv("KINETO_LOG_LEVEL", "100")  # The first profiler in a process sets the logging of all later ones.
    x = torch.ones(2)
    with torch.autograd.profiler.profile() as profile:
        with private_apis.not_profiling_operators():
            x.sin()
        x.cos()
    names = {event.name() for event in profile.kineto_results.events()}
    assert "aten::sin" not in names
    assert "aten::cos" in names


def test_the_profiler_still_reports_allocations():
    with measuring_peak(torch.device("cpu")) as peak:
        torch.empty(4096, dtype=torch.uint8)
        torch.empty(1024, dtype=torch.uint8)
    assert peak.bytes == 4096


@pytest.mark.slow
def test_a_recurrent_module_can_be_kept_from_other_libraries_kernels():
    from transformers.models.qwen3_5 import modeling_qwen3_5

    module = tiny_model("qwen3_5_text", **FAMILIES["qwen3_5_text"]).model.layers[0].linear_attn
    names = ("causal_conv1d_fn", "torch_chunk_gated_delta_rule")
    called = set()

    def note_call(frame, event, argument):
        called.add((frame.f_code.co_name, frame.f_globals["__name__"]))

    with private_apis.using_pytorch_recurrences(module):
        assert [getattr(modeling_qwen3_5, name).__code__.co_name for name in names] == list(names)
        sys.setprofile(note_call)
        try:
            module(torch.ones(1, 3, module.hidden_size))
        finally:
            sys.setprofile(None)
    assert {(name, modeling_qwen3_5.__name__) for name in names} <= called
