"""Compares the fused path with plain PEFT in float64, across shapes, adapters and dtypes."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_ops import optimize_model
from lora_ops.engine.build import read_decoder
from lora_ops.engine.patch import engine_of
from lora_ops.engine.policy import PolicyChooser
from lora_ops.engine.weights.interface import RESIDENT
from lora_ops.kernels.dropout import Dropout, draw_seed
from lora_ops.kernels.trials import relative_error
from lora_ops.memory.footprint import CheckpointPolicy
from tests.models import (
    DEVICE,
    FAMILIES,
    assert_same_step,
    gradients,
    in_float64,
    loss_and_gradients,
    padded_batch,
    tiny_peft,
)

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ARCHITECTURES = {name: FAMILIES[name] for name in ("llama", "qwen2", "qwen3", "mistral")}
SHORT = {"original_max_position_embeddings": 8}
ROPE_SCALINGS = {
    "linear": {"factor": 3.0},
    "yarn": {"factor": 2.0, **SHORT},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "longrope": {"factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0], **SHORT},
}
policies = pytest.mark.parametrize("memory", ["keep", "recompute", "offload"])


def assert_exact(model, batch, memory, **options):
    """Assert that a step takes the fused path, and gives the loss and gradients of plain PEFT in float64."""
    expected = loss_and_gradients(in_float64(model), batch)
    assert_same_step(loss_and_gradients(optimize_model(model, memory, **options), batch), expected)
    assert model.mlkit_report.path == "fused"


@policies
def test_left_padding(memory):
    assert_exact(tiny_peft("mistral", sliding_window=5), padded_batch([19, 2, 12], "left"), memory)


@pytest.mark.parametrize("scaling", ROPE_SCALINGS)
def test_rope_scalings(scaling):
    rope = {"rope_type": scaling, "rope_theta": 100.0, **ROPE_SCALINGS[scaling]}
    batch = padded_batch([23, 9])
    batch["labels"][:, 7:] = -100  # The scaling still goes by the whole length.
    assert_exact(tiny_peft(rope_parameters=rope, max_position_embeddings=16), batch, "recompute")


@settings(max_examples=60)
@given(
    architecture=st.sampled_from(sorted(ARCHITECTURES)),
    heads=st.sampled_from([(1, 1), (3, 1), (3, 3), (6, 2)]),
    head_size=st.sampled_from([6, 10, 16]),  # A norm over 2 is too ill-conditioned for the reference itself.
    sizes=st.tuples(st.integers(1, 3), st.integers(2, 7), st.integers(1, 50), st.integers(5, 130)),
    # If no scored token sees another, Q's and K's gradients are nothing but rounding, in PEFT too.
    lengths=st.lists(st.integers(2, 30), min_size=1, max_size=4).filter(lambda lengths: max(lengths) > 3),
    targets=st.sets(st.sampled_from(TARGETS), min_size=1),
    ranks=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    kept=st.integers(0, 3),
)
@pytest.mark.slow
def test_odd_shapes(architecture, heads, head_size, sizes, lengths, targets, ranks, switches, kept):
    layers, width, intermediate, vocabulary = sizes
    rslora, tied, bias = switches
    query_heads, kv_heads = heads
    rank, other_rank = ranks
    if targets <= {"q_proj", "k_proj"}:
        targets = targets | {"v_proj"}
    targets = sorted(targets)
    lora = {
        "target_modules": targets,
        "r": rank,
        "rank_pattern": {targets[0]: other_rank},
        "alpha_pattern": {targets[-1]: 3},
        "use_rslora": rslora,
    }
    family_settings = ARCHITECTURES[architecture] or {"attention_bias": bias, "mlp_bias": bias}
    model = tiny_peft(
        architecture,
        lora,
        num_hidden_layers=layers,
        num_attention_heads=query_heads,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
        hidden_size=max(2, query_heads) * width * 3,
        intermediate_size=intermediate,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        **family_settings,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PolicyChooser, "choose", lambda *_: CheckpointPolicy(min(kept, layers)))
        assert_exact(model, padded_batch(lengths, vocabulary=vocabulary), "auto", backend="torch")


@pytest.mark.parametrize(
    ("backend", "memory"),
    [
        ("torch", "keep"),
        ("torch", "recompute"),
        ("torch", "offload"),
        pytest.param("triton", "keep", marks=pytest.mark.slow),
        pytest.param("triton", "recompute", marks=pytest.mark.slow),
    ],
)
@pytest.mark.exhaustive
def test_dropout(backend, memory):
    model = optimize_model(tiny_peft("qwen2", {"lora_dropout": 0.3}), memory, backend=backend)
    reference = in_float64(tiny_peft("qwen2", {"lora_dropout": 0.3}))
    ids = padded_batch([25])["input_ids"]
    batch = {"input_ids": ids, "labels": ids}

    # Draw the seeds that the engine will draw, and give the reference the same masks.
    torch.manual_seed(7)
    decoder = read_decoder(model.get_base_model(), engine_of(model).spec, RESIDENT)
    masks = [Dropout(0.3, draw_seed()) for _ in decoder.dropouts]
    modules = [module for module in reference.modules() if isinstance(module, torch.nn.Dropout)]
    for module, dropout in zip(modules, masks, strict=True):
        module.forward = lambda x, dropout=dropout: x * dropout.mask(x[0]) / 0.7
    torch.manual_seed(7)
    first = loss_and_gradients(model, batch)

    assert_same_step(first, loss_and_gradients(reference, batch))
    assert model.mlkit_report.path == "fused"
    assert model.mlkit_report.backend == backend
    assert len({dropout.seed for dropout in masks}) == len(masks)
    first_loss, _ = first
    assert model(**batch).loss != first_loss
    model.eval()
    assert model(**batch).loss == model(**batch).loss


@pytest.mark.parametrize(
    "lora",
    [
        {"layers_to_transform": [1], "target_modules": TARGETS},
        {"layers_to_transform": [0], "target_modules": ["down_proj"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["last layer", "first layer", "adapted head", "trained embeddings"],
)
def test_what_is_trained(lora):
    assert_exact(tiny_peft(lora=lora), padded_batch([14, 9]), "recompute")


def test_frozen_a_matrices():
    model = tiny_peft()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    assert_exact(model, padded_batch([14, 9]), "keep")


def test_a_confident_model_keeps_its_small_gradients():
    model = tiny_peft()
    batch = padded_batch([6])
    hidden = model(batch["input_ids"], output_hidden_states=True).hidden_states[-1][0, 4].detach()
    model.get_output_embeddings().weight[9] = 20 * hidden / hidden.square().sum()
    batch["labels"] = torch.tensor([[-100] * 5 + [9]], device=DEVICE)
    reference = in_float64(model)
    log_probs = reference(batch["input_ids"]).logits[0, 4].log_softmax(0)
    (-log_probs[9]).backward()
    loss, actual = loss_and_gradients(optimize_model(model), batch)
    assert loss < 1e-5
    assert all(relative_error(actual[name], expected) < 1e-4 for name, expected in gradients(reference).items())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU adds in any order")
@pytest.mark.slow
def test_the_policies_agree_to_the_bit():
    model = tiny_peft("qwen3")
    batch = padded_batch([30, 17])
    keep = loss_and_gradients(optimize_model(model, "keep"), batch)
    for memory in ("recompute", "offload"):
        torch.testing.assert_close(loss_and_gradients(optimize_model(model, memory), batch), keep, rtol=0, atol=0)


def mixed_precisions(half):
    """Return the ways to mix a 16-bit dtype with float32, as the dtypes of the base, the adapter and autocast."""
    return [
        (half, torch.float32, None),
        (half, half, None),
        (half, torch.float32, half),
        (half, half, half),
        (torch.float32, torch.float32, half),
        (torch.float32, half, half),
        (torch.float32, half, None),
    ]


def as_one_vector(gradients_by_name):
    return torch.cat([gradient.flatten() for gradient in gradients_by_name.values()])


@pytest.mark.parametrize("memory", ["keep", "offload"])
@pytest.mark.parametrize(
    ("base", "adapter", "autocast"),
    [
        *mixed_precisions(torch.bfloat16),
        *mixed_precisions(torch.float16),
        (torch.float16, torch.float32, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.slow
def test_16_bit_error_is_at_most_twice_pytorchs(base, adapter, autocast, memory):
    model = tiny_peft("qwen2", dtype=base, hidden_size=32)
    batch = padded_batch([40, 31, 25])
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(adapter)
    _, truth = loss_and_gradients(in_float64(model), batch)

    def error(model):
        with torch.autocast(DEVICE.type, dtype=autocast, enabled=autocast is not None):
            loss = model(**batch).loss
        loss.backward()
        actual = gradients(model)
        assert {gradient.dtype for gradient in actual.values()} == {adapter}
        return relative_error(as_one_vector(actual), as_one_vector(truth))

    assert error(optimize_model(copy.deepcopy(model), memory)) <= 2 * error(model)
