"""Compares every family on the fused path with plain PEFT in float64."""

import importlib

import pytest
import torch

from lora_ops import optimize_model
from lora_ops.architectures.registry import describe
from lora_ops.kernels.trials import relative_error
from tests.models import (
    DEVICE,
    EXPERTS,
    FAMILIES,
    MULTIMODAL,
    assert_same_step,
    family_peft,
    in_float64,
    loss_and_gradients,
    padded_batch,
    row_by_row,
    rows_with_prefixes,
    slow_except_llama,
    tiny_peft,
)

TOP_K_SETTINGS = ("num_experts_per_tok", "top_k_experts")
UNEVEN_ROWS = [(0, 14, 9), (1, 0, 3), (0, 14, 2), (0, 9, 11), (1, 0, 30)]
BFLOAT16_TOLERANCE = 0.2
"""A bfloat16 gradient may have this relative error. A doubled gradient has an error of 1, and a negated one of 2.

On a CPU, with the native and the reference kernels, the worst matrix had 0.09 in Gemma 4 and at most 0.05 elsewhere.
"""
pytestmark = pytest.mark.filterwarnings("error:mlkit is using")


@pytest.mark.parametrize("family", slow_except_llama([*FAMILIES, *MULTIMODAL]))
def test_gradients_under_each_policy(family):
    model = family_peft(family)
    batch = rows_with_prefixes(UNEVEN_ROWS)
    expected = row_by_row(in_float64(model), batch)
    for memory in ("keep", "recompute", "offload"):
        assert_same_step(loss_and_gradients(optimize_model(model, memory), batch), expected)
        assert model.mlkit_report.path == "fused"


@pytest.mark.parametrize(
    "family", ["gemma2", "gemma4_text with experts", "phi3", "granite", "gpt_oss", "qwen3_5_text", "lfm2"]
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_gradients_through_the_triton_kernels(family):
    pytest.importorskip("triton")
    model = family_peft(family)
    batch = rows_with_prefixes([(0, 8, 2), (0, 8, 1)])
    expected = row_by_row(in_float64(model), batch)
    assert_same_step(loss_and_gradients(optimize_model(model, "keep", backend="triton"), batch), expected)
    assert model.mlkit_report.backend == "triton"


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_5", "lfm2"])
@pytest.mark.slow
def test_recurrent_layers_continue_from_prefixes_of_several_chunks(family):
    model = family_peft(family)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # Otherwise a state would be forgotten within a few tokens.
            parameter.data -= 4
    batch = rows_with_prefixes([(0, 140, 9), (0, 140, 1), (0, 70, 70), (0, 64, 3), (0, 20, 5), (1, 0, 30)])
    expected = row_by_row(in_float64(model), batch)
    assert_same_step(loss_and_gradients(optimize_model(model, "recompute"), batch), expected)


@pytest.mark.parametrize("family", slow_except_llama(FAMILIES))
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_bfloat16_passes_the_layer_check_and_keeps_the_loss(family, weights):
    model = family_peft(family, weights)
    batch = padded_batch([17, 9])
    expected, _ = row_by_row(in_float64(model), batch)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss, gradients = loss_and_gradients(optimize_model(model, "recompute"), batch)
    assert float(loss) == pytest.approx(float(expected), rel=0.03)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients.values())


def well_conditioned_peft(family, dtype):
    """Return a tiny model of a family in which rounding to bfloat16 changes the gradients only a little.

    In the usual tiny models, rounding alone can change a gradient by more than its own size, in plain PEFT too. So here
    each token goes to every expert, which leaves the router no tie to break, and the layers' norms scale by about 1/4.
    """
    every_expert = {name: EXPERTS["num_experts"] for name in TOP_K_SETTINGS if name in FAMILIES[family]}
    model = family_peft(family, dtype, **every_expert)
    # A norm scales by offset + weight, and its weight begins near 1.
    offset = describe(model.config.to_dict()).final_norm.offset
    for name, parameter in model.named_parameters():
        # The norm within linear attention has no offset, unlike the other norms of its model.
        if ".layers." in name and name.endswith("norm.weight") and "linear_attn" not in name:
            parameter.data = (offset + parameter.data) / (4 * (offset + 1)) - offset
    return model


@pytest.mark.parametrize("family", slow_except_llama(FAMILIES))
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_bfloat16_gradients_stay_close_to_float64(family, weights):
    model = well_conditioned_peft(family, weights)
    batch = padded_batch([17, 9])
    _, expected = row_by_row(in_float64(model), batch)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        _, gradients = loss_and_gradients(optimize_model(model, "recompute"), batch)
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert relative_error(gradient, expected[name]) < BFLOAT16_TOLERANCE, name
        # The tolerance must be tight enough to catch a wrong sign or a wrong scale.
        assert relative_error(-gradient, expected[name]) > BFLOAT16_TOLERANCE, name
        assert relative_error(2 * gradient, expected[name]) > BFLOAT16_TOLERANCE, name


def test_the_gemma_test_saturates_its_softcap():
    logits = family_peft("gemma2")(padded_batch([17])["input_ids"]).logits
    assert logits.abs().max() > 0.99 * FAMILIES["gemma2"]["final_logit_softcapping"]


def test_the_gpt_oss_test_reaches_its_clamp():
    model = family_peft("gpt_oss")
    ids = padded_batch([17])["input_ids"]
    clamped = model(ids).logits
    for layer in model.get_base_model().model.layers:
        layer.mlp.experts.get_base_layer().limit = 1000.0
    assert (model(ids).logits - clamped).abs().max() > 0.01


@pytest.mark.parametrize(("family", "matrix"), [("lfm2", "conv.in_proj"), ("qwen3_5_text", "in_proj_qkv")])
def test_a_recurrent_block_replays_its_dropout(family, matrix):
    model = tiny_peft(family, {"lora_dropout": 0.5}, torch.float64, **FAMILIES[family])
    ids = padded_batch([12])["input_ids"]
    parameter = next(each for name, each in model.named_parameters() if f"{matrix}.lora_B" in name)
    optimize_model(model, "recompute")

    def loss():
        torch.manual_seed(3)
        return model(input_ids=ids, labels=ids).loss

    before = loss()
    before.backward()
    parameter.data[0, 0] += 1e-4
    finite_difference = float((loss() - before).detach()) / 1e-4
    assert finite_difference == pytest.approx(float(parameter.grad[0, 0]), rel=1e-2)


def test_under_long_rope_a_sequences_loss_does_not_depend_on_its_batch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = family_peft(
        "phi3", partial_rotary_factor=1.0, hidden_size=32, rope_parameters=rope, original_max_position_embeddings=16
    )
    batch = rows_with_prefixes([(0, 12, 2), (0, 12, 18)])
    expected = row_by_row(in_float64(model), batch)
    assert_same_step(loss_and_gradients(optimize_model(model), batch), expected)


def scaled(forward):
    return lambda module, *args, **kwargs: 1.01 * forward(module, *args, **kwargs)


def without_rotation(apply_rope):
    return lambda q, k, *args, **kwargs: (q, k)


def without_window(create_mask):
    return lambda **kwargs: None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("family", "name", "change", "culprit"),
    [
        ("llama", "LlamaMLP.forward", scaled, "model.layers.0"),
        ("llama", "apply_rotary_pos_emb", without_rotation, "model.layers.0"),
        ("qwen3_moe", "Qwen3MoeMLP.forward", scaled, "model.layers.1"),
        ("qwen3_5_text", "Qwen3_5RMSNormGated.forward", scaled, "model.layers.0"),
        ("lfm2", "Lfm2ShortConv.forward", scaled, "model.layers.0"),
        ("mistral", "create_sliding_window_causal_mask", without_window, "model.layers.0"),
    ],
)
def test_a_transformers_that_computes_something_else_is_noticed(family, name, change, culprit, dtype, monkeypatch):
    package = family.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    class_name, _, attribute = name.rpartition(".")
    owner = getattr(module, class_name) if class_name else module
    monkeypatch.setattr(owner, attribute, change(getattr(owner, attribute)))
    model = family_peft(family, dtype)
    batch = padded_batch([17])
    with pytest.warns(UserWarning, match=f"general path, because mlkit's {culprit} differs from transformers' own"):
        optimize_model(model)
    if dtype == torch.float32:
        expected = row_by_row(in_float64(family_peft(family)), batch)
        assert_same_step(loss_and_gradients(model, batch), expected)


def test_the_layer_check_leaves_the_model_as_it_was():
    model = family_peft("gpt_oss")
    ids = padded_batch([17])["input_ids"]
    before = model(ids).logits
    config = model.config.to_dict()
    optimize_model(model)
    assert torch.equal(model(ids).logits, before)
    assert model.config.to_dict() == config
    assert model.training
