"""Computes the expected results with plain transformers, PEFT and bitsandbytes, one unpadded sequence at a time."""

import copy
import shutil
import warnings
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lora_ops.data.examples import TokenSequence
from tests.tokenizer import byte_tokenizer

ROWS = [
    {"prompt": "Hi", "chosen": "Hello", "rejected": "No"},
    {"prompt": "2 + 2?", "chosen": "4.", "rejected": "Five"},
]
BETA = 0.1
SIMPO_MARGIN = 0.5
REPLY_TOKENS = 8
TOKENIZER = byte_tokenizer()
END_OF_TURN = TOKENIZER.convert_tokens_to_ids("<|im_end|>")


def load_model(folder: Path, multimodal: bool, **options) -> PreTrainedModel:
    """Load a model in float32, with the plainest implementations of attention and of experts."""
    auto_class = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto_class.from_pretrained(folder, dtype=torch.float32, **plain, **options)


def load_base_model(folder: Path, form: str, quantize: str) -> PreTrainedModel:
    """Return a dense model with the values that mlkit should compute with."""
    if form == "prequantized":
        model = load_model(folder.with_name("dense"), multimodal=False)
    elif form == "mxfp4":
        model = load_model(folder, multimodal=False, quantization_config=Mxfp4Config(dequantize=True))
        for parameter in model.parameters():
            parameter.data = parameter.data.float()  # The experts come in bfloat16.
    else:
        model = load_model(folder, multimodal=form == "multimodal")
    if quantize == "nf4" or form == "prequantized":
        round_weights_to_nf4(model)
    return model


@torch.no_grad()
def round_weights_to_nf4(model: PreTrainedModel) -> None:
    """Round every linear module but the head, and every expert's matrices, to the values that NF4 can hold."""
    matrices = []
    for module in model.modules():
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            matrices.append(module.weight)
        elif isinstance(module, Conv1D):
            matrices.append(module.weight.T)
    for weight in expert_weights(model):
        matrices.extend(weight)
    for matrix in matrices:
        packed, state = quantize_4bit(matrix.contiguous(), quant_type="nf4", compress_statistics=True)
        matrix.copy_(dequantize_4bit(packed, state))


@torch.no_grad()
def save_teacher(model_folder: Path, form: str, folder: Path) -> PreTrainedModel:
    """Copy a checkpoint with the weights of its norms doubled, and return that model."""

    def double_norms(named_tensors) -> None:
        for name, tensor in named_tensors:
            if name.endswith(("norm.weight", "ln_f.weight")):
                tensor.mul_(2)

    shutil.copytree(model_folder, folder)
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        double_norms(tensors.items())
        save_file(tensors, path, {"format": "pt"})
    teacher = load_base_model(model_folder, form, quantize="none")
    double_norms(teacher.named_parameters())
    return teacher


def expert_weights(model: PreTrainedModel) -> list[Tensor]:
    """Return the weights that hold a matrix for each expert, of shape (experts, rows, columns)."""
    return [weight for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]


def with_adapter(base: PreTrainedModel, folder: str) -> PeftModel:
    """Return a copy of the base model with a trainable adapter, which must have every tensor that PEFT expects."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(copy.deepcopy(base), folder, is_trainable=True, torch_device="cpu").eval()


def adapter_weights(model: PeftModel) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def prompt_ids(prompt: str) -> list[int]:
    messages = [{"role": "user", "content": prompt}]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def logits(model: nn.Module, ids: list[int]) -> Tensor:
    """Return the logits of one sequence, of shape (tokens, vocabulary)."""
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def reply_log_probs(model: nn.Module, column: str) -> list[Tensor]:
    """Return, for each row, the log-probability of each token of its reply in `column`, and of the end of the turn."""
    log_probs = []
    for row in ROWS:
        reply = [*TOKENIZER.encode(row[column], add_special_tokens=False), END_OF_TURN]
        reply_logits = logits(model, prompt_ids(row["prompt"]) + reply[:-1])[-len(reply) :]
        log_probs.append(reply_logits.log_softmax(-1)[range(len(reply)), reply])
    return log_probs


def loss(objective: str, model: nn.Module, reference_model: nn.Module) -> Tensor:
    """Return the loss over all rows, by the formulas in docs/preferences.md. Only DPO uses the reference model."""
    chosen = reply_log_probs(model, "chosen")
    chosen_nll = -torch.cat(chosen).mean()
    if objective == "sft":
        return chosen_nll

    rejected = reply_log_probs(model, "rejected")
    if objective == "dpo":
        with torch.no_grad():
            reference_lead = sums(reply_log_probs(reference_model, "chosen"))
            reference_lead -= sums(reply_log_probs(reference_model, "rejected"))
        return -logsigmoid(BETA * (sums(chosen) - sums(rejected) - reference_lead)).mean()
    if objective == "simpo":
        return -logsigmoid(BETA * (means(chosen) - means(rejected)) - SIMPO_MARGIN).mean()
    assert objective == "orpo"
    lead_in_log_odds = log_odds(means(chosen)) - log_odds(means(rejected))
    return chosen_nll - BETA * logsigmoid(lead_in_log_odds).mean()


def sampled_loss(model: nn.Module, groups: list[list[TokenSequence]], teacher: nn.Module | None) -> Tensor:
    """Return the loss of distillation, or without a teacher of GRPO, by the formulas in docs/rewards.md."""
    sequences = [sequence for group in groups for sequence in group]
    log_probs = [sampled_log_probs(model, sequence) for sequence in sequences]
    if teacher:
        advantages = torch.cat([sampled_log_probs(teacher, each) for each in sequences]) - torch.cat(log_probs)
    else:
        rewards = torch.tensor([[each.token_ids[each.supervised].sum() % 5.0 for each in group] for group in groups])
        by_reply = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        advantages = by_reply.flatten().repeat_interleave(torch.tensor(list(map(len, log_probs))))
    policy = torch.cat(log_probs)
    return -(advantages.detach() * (policy - policy.detach()).exp()).mean()


def sampled_log_probs(model: nn.Module, sequence: TokenSequence) -> Tensor:
    ids = sequence.token_ids.tolist()
    return logits(model, ids[:-1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]][sequence.supervised[1:]]


def sums(log_probs: list[Tensor]) -> Tensor:
    return torch.stack([reply.sum() for reply in log_probs])


def means(log_probs: list[Tensor]) -> Tensor:
    return torch.stack([reply.mean() for reply in log_probs])


def log_odds(log_probs: Tensor) -> Tensor:
    return log_probs - torch.log1p(-log_probs.exp())


def greedy_replies(model: nn.Module) -> list[str]:
    """Return the model's greedy reply to each row's prompt."""
    replies = []
    for row in ROWS:
        prompt = torch.tensor([prompt_ids(row["prompt"])])
        output = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=REPLY_TOKENS,
            eos_token_id=[TOKENIZER.eos_token_id, END_OF_TURN],
        )
        replies.append(TOKENIZER.decode(output[0, prompt.shape[1] :], skip_special_tokens=True))
    return replies
