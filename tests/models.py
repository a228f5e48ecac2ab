"""Builds tiny random models and batches, and compares a step with that of plain PEFT in float64."""

import copy
from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.registry import describe
from lora_ops.kernels.trials import relative_error
from lora_ops.loading.adapters import add_new_adapter, lora_config

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = {
    "vocab_size": 97,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"query_pre_attn_scalar": 5, **WINDOWS}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 4.0}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA_4 = {
    "sliding_window": 5,
    "global_head_dim": 16,
    "final_logit_softcapping": 1.5,
    "vocab_size_per_layer_input": 261,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 128.0, "original_max_position_embeddings": 4}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"attention_bias": True},
    "gemma2": {**GEMMA, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 1.0},
    "gemma3_text": GEMMA,
    "gemma4_text": {
        **GEMMA_4,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
    },
    "gemma4_text with experts": {
        **GEMMA_4,
        **WINDOWS,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "phi3": {"sliding_window": 7, "partial_rotary_factor": 0.5},
    "granite": GRANITE,
    "granitemoehybrid": {
        **GRANITE,
        "num_local_experts": 0,
        "shared_intermediate_size": 20,
        "position_embedding_type": "rope",
        "layer_types": ["attention"] * 2,
        "mamba_n_heads": 4,
    },
    "smollm3": {"no_rope_layers": [1, 0]},
    "olmo3": WINDOWS,
    "ministral3": {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.5}},
    "qwen3_moe": {**EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_moe without normalizing": EXPERTS,
    "qwen3_5_text": QWEN_3_5,
    "qwen3_5_moe_text": {**QWEN_3_5, **EXPERTS, "shared_expert_intermediate_size": 12},
    "gpt_oss": {**WINDOWS, "num_local_experts": 5, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 4, "conv_bias": True},
}
"""This has each family of the fused path, and the settings that set it apart. A name's first word is its model_type."""
MULTIMODAL = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "qwen3_5": "qwen3_5_text", "mistral3": "ministral3"}
"""This maps the model_type of each multimodal model to the family of its language model."""
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
TOWERS = {
    "gemma3": {"vision_config": VISION | {"patch_size": 14}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": VISION | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 4}},
    "qwen3_5": {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}},
    "mistral3": {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8, "patch_size": 14}},
}


def slow_except_llama(families):
    """Return the families as a test's parameters, with all but Llama marked as slow."""
    return [pytest.param(family, marks=() if family == "llama" else pytest.mark.slow) for family in families]


def tiny_config(model_type="llama", **overrides):
    """Return a config with tiny sizes. For a multimodal model, the overrides apply to its language model."""
    if model_type in MULTIMODAL:
        text_family = MULTIMODAL[model_type]
        text = tiny_config(text_family, **FAMILIES[text_family] | overrides)
        tower = copy.deepcopy(TOWERS[model_type])
        return AutoConfig.for_model(
            model_type, text_config=text.to_dict(), tie_word_embeddings=text.tie_word_embeddings, **tower
        )
    sizes = dict(SIZES)
    if model_type == "gpt2":
        del sizes["head_dim"], sizes["num_key_value_heads"]
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return AutoConfig.for_model(model_type.split()[0], **copy.deepcopy(sizes | overrides))


def tiny_model(model_type="llama", **overrides):
    """Return a tiny transformers model whose weights are random, and the same on every call."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **overrides)
    # The other implementations skip a softcap, or have no float64.
    plain = {"attn_implementation": "eager"} if describe(config.to_dict()).needs_eager_attention else {}
    auto_class = AutoModelForImageTextToText if model_type in MULTIMODAL else AutoModelForCausalLM
    model = auto_class.from_config(config, experts_implementation="eager", **plain)
    # Fresh norms are ones and fresh biases zeros, which would hide mistakes.
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        torch.nn.init.normal_(parameter, mean=1.0 if is_scale else 0.0, std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            torch.nn.init.normal_(buffer, mean=1.0, std=0.2)
    if model_type == "gpt_oss":
        move_experts_to_their_limit(model)
    return model


def move_experts_to_their_limit(model):
    """Shift a few of gpt-oss's biases to where its activation clamps, so that some tokens are clamped and some are not.

    A lower `swiglu_limit` in the config would do the same, but transformers 5.17 ignores that setting.
    """
    for layer in model.model.layers:
        experts = layer.mlp.experts
        gate_bias = experts.gate_up_proj_bias.data[:, 0::2]
        up_bias = experts.gate_up_proj_bias.data[:, 1::2]
        gate_bias[:, 0] += experts.limit
        up_bias[:, 1] += experts.limit
        up_bias[:, 2] -= experts.limit


def tiny_peft(model_type="llama", lora=None, dtype=torch.float32, **overrides):
    """Return a tiny model with an adapter. `lora` has options for its LoraConfig, and `overrides` for the model."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "fan_in_fan_out": model_type == "gpt2"}
    config = LoraConfig(task_type="CAUSAL_LM", **options | (lora or {}))
    return with_trained_adapter(tiny_model(model_type, **overrides).to(dtype), config)


def family_peft(family, dtype=torch.float32, **overrides):
    """Return a tiny model of one of the `FAMILIES`, with an adapter on every matrix, routers and experts included."""
    base = tiny_model(family, **FAMILIES.get(family, {}) | overrides).to(dtype)
    spec = describe(base.config.to_dict())
    parameters = {linear.path for _, linear in spec.named_linears() if linear.is_parameter}
    lora = LoraSpec(rank=4, targets=["all-linear", *parameters])
    return with_trained_adapter(base, lora_config(base, spec, lora))


def with_trained_adapter(base, config, std=0.1):
    """Add an adapter whose B is random, since the zeros of a new one would give A no gradient."""
    model = add_new_adapter(base, config, seed=1)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=std)
    return model.to(DEVICE).train()


def padded_batch(lengths, side="right", vocabulary=97, seed=0):
    """Return random sequences of these lengths. About half the tokens are supervised, but never the first."""
    generator = torch.Generator().manual_seed(seed)
    shape = (len(lengths), max(lengths))
    ids = torch.randint(3, vocabulary, shape, generator=generator)
    mask = torch.zeros(shape, dtype=torch.long)
    supervised = torch.rand(shape, generator=generator) < 0.5
    for row, length in enumerate(lengths):
        start = 0 if side == "right" else shape[1] - length
        mask[row, start : start + length] = 1
        supervised[row, start + length // 2] = True
        supervised[row, start] = False
    batch = {
        "input_ids": ids * mask,
        "attention_mask": mask,
        "labels": ids.masked_fill(~supervised | ~mask.bool(), -100),
    }
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def gradients(model):
    """Return a copy of each trainable parameter's gradient, by name."""
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


def loss_and_gradients(model, batch):
    """Run a forward and a backward pass from zeroed gradients, and return the loss and the gradients."""
    model.zero_grad()
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.detach(), gradients(model)


def row_by_row(model, batch):
    """Return the loss and the gradients of a right-padded batch, running each sequence alone and unpadded."""
    model.zero_grad()
    total = 0
    count = (batch["labels"] >= 0).sum()
    for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True):
        logits = model(input_ids=ids[mask][None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels[mask][1:], reduction="sum") / count
    total.backward()
    return total.detach(), gradients(model)


@contextmanager
def recording_saved_shapes():
    """Yield a list that receives the shape of each tensor that autograd saves within the block."""
    shapes = []

    def record(tensor):
        shapes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        yield shapes


def in_float64(model):
    return copy.deepcopy(model).double()


def assert_same_step(actual, expected, tolerance=1e-4):
    """Assert that two results of `loss_and_gradients` agree within a relative tolerance, matrix by matrix."""
    loss, grads = actual
    true_loss, true_grads = expected
    assert relative_error(loss, true_loss) < tolerance
    assert grads.keys() == true_grads.keys()
    # A gradient that is zero in theory, such as Q's on a single token, is held to the scale of the others.
    floor = 1e-3 * max(gradient.norm() for gradient in true_grads.values())
    for name, gradient in true_grads.items():
        assert (grads[name] - gradient).norm() < tolerance * max(gradient.norm(), floor), name


def rows_with_prefixes(rows, seed=0):
    """Return a padded batch whose sequences begin with one of two prefixes.

    Each of `rows` is (which prefix, how many of its tokens, how many tokens of the sequence's own after them).
    """
    batch = padded_batch([shared + own for _, shared, own in rows], seed=seed)
    opening_length = max(30, *(shared for _, shared, _ in rows))
    openings = padded_batch([opening_length] * 2, seed=seed + 1)["input_ids"]
    for index, (opening, shared, _) in enumerate(rows):
        batch["input_ids"][index, :shared] = openings[opening, :shared]
    return batch | {"labels": batch["input_ids"].masked_fill(batch["labels"] < 0, -100)}
