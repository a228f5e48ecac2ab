"""Tiny random models, and plain PEFT in float64 to hold them against."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from lora_ops.kernels.trials import relative_error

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


def tiny_model(model_type="llama", **overrides):
    sizes = dict(SIZES)
    if model_type == "gpt2":
        del sizes["head_dim"], sizes["num_key_value_heads"]
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | overrides))
    for name, parameter in model.named_parameters():
        # Fresh norms are ones and fresh biases zeros, which would hide mistakes.
        is_norm = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_norm), std=0.2)
    return model


def tiny_peft(model_type="llama", lora=None, dtype=torch.float32, **overrides):
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "fan_in_fan_out": model_type == "gpt2"}
    config = LoraConfig(task_type="CAUSAL_LM", **options | (lora or {}))
    model = get_peft_model(tiny_model(model_type, **overrides).to(dtype), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(DEVICE).train()


def padded_batch(lengths, side="right", vocabulary=97, seed=0):
    """Rows with an unsupervised first token, and a random half of the others supervised."""
    generator = torch.Generator().manual_seed(seed)
    shape = (len(lengths), max(lengths))
    ids = torch.randint(3, vocabulary, shape, generator=generator)
    mask, supervised = torch.zeros(shape, dtype=torch.long), torch.rand(shape, generator=generator) < 0.5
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
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.detach(), gradients(model)


def in_float64(model):
    return copy.deepcopy(model).double()


def assert_same_step(actual, expected, tolerance=1e-4):
    (loss, grads), (true_loss, true_grads) = actual, expected
    assert relative_error(loss, true_loss) < tolerance
    assert grads.keys() == true_grads.keys()
    # A gradient that is zero in theory, such as Q's on a single token, is held to the scale of the others.
    floor = 1e-3 * max(gradient.norm() for gradient in true_grads.values())
    for name, gradient in true_grads.items():
        assert (grads[name] - gradient).norm() < tolerance * max(gradient.norm(), floor), name
