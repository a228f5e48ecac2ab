"""Computes the expected results with plain transformers, PEFT and bitsandbytes, one unpadded sequence at a time."""

import copy
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Mxfp4Config,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.pytorch_utils import Conv1D

from tests.images import asked, load_processor, processed, save_image
from tests.tokenizer import byte_tokenizer

BETA = 0.1
SIMPO_MARGIN = 0.5
REPLY_TOKENS = 8
MULTIMODAL_FORMS = ("multimodal", "with images")
END_OF_TURN = byte_tokenizer().convert_tokens_to_ids("<|im_end|>")


class Row(NamedTuple):
    """Holds a preference pair, and what transformers makes of its prompt."""

    prompt: str
    image: str | None
    chosen: str
    rejected: str
    tokenizer: PreTrainedTokenizerBase
    inputs: dict[str, Tensor]

    def columns(self, **replies: str) -> dict:
        """Return the row as a data file has it, with these columns for its replies."""
        return {"prompt": self.prompt, **replies} | ({"image": self.image} if self.image else {})


def make_rows(folder: Path, form: str) -> list[Row]:
    """Return two rows. If they have images, their prompts differ in nothing else."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = []
    for number, (prompt, chosen, rejected) in enumerate([("Hi", "Hello", "No"), ("2 + 2?", "4.", "Five")]):
        if form == "with images":
            prompt = "Hi"
            image = save_image(f"{number}.png", seed=number)
            inputs = processed(load_processor(folder), [asked(prompt, image)], add_generation_prompt=True)
        else:
            image = None
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        rows.append(Row(prompt, image, chosen, rejected, tokenizer, dict(inputs)))
    return rows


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
        model = load_model(folder, multimodal=form in MULTIMODAL_FORMS)
    if quantize == "nf4" or form == "prequantized":
        round_weights_to_nf4(model)
    return model


@torch.no_grad()
def round_weights_to_nf4(model: PreTrainedModel) -> None:
    """Round the decoder's linear modules, and every expert's matrices, to the values that NF4 can hold."""
    matrices = []
    for module in model.get_decoder().modules():
        if isinstance(module, nn.Linear):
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


def logits(model: nn.Module, row: Row, reply: list[int]) -> Tensor:
    """Return the logits of a row's prompt and of these tokens after it, of shape (tokens, vocabulary)."""
    reply_ids = torch.tensor([reply], dtype=torch.long)
    inputs = {name: value for name, value in row.inputs.items() if name != "attention_mask"}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply_ids], dim=1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(reply_ids)], dim=1)
    return model(**inputs, use_cache=False).logits[0]


def log_probs_of(model: nn.Module, row: Row, reply: list[int]) -> Tensor:
    """Return the log-probability of each token of a reply to the row's prompt."""
    return logits(model, row, reply[:-1])[-len(reply) :].log_softmax(-1)[range(len(reply)), reply]


def reply_log_probs(model: nn.Module, rows: list[Row], column: str) -> list[Tensor]:
    """Return, for each row, the log-probability of each token of its reply in `column`, and of the end of the turn."""
    replies = [[*row.tokenizer.encode(getattr(row, column), add_special_tokens=False), END_OF_TURN] for row in rows]
    return [log_probs_of(model, row, reply) for row, reply in zip(rows, replies, strict=True)]


def loss(objective: str, rows: list[Row], model: nn.Module, reference_model: nn.Module) -> Tensor:
    """Return the loss over all rows, by the formulas in docs/preferences.md. Only DPO uses the reference model."""
    chosen = reply_log_probs(model, rows, "chosen")
    chosen_nll = -torch.cat(chosen).mean()
    if objective == "sft":
        return chosen_nll

    rejected = reply_log_probs(model, rows, "rejected")
    if objective == "dpo":
        with torch.no_grad():
            reference_lead = sums(reply_log_probs(reference_model, rows, "chosen"))
            reference_lead -= sums(reply_log_probs(reference_model, rows, "rejected"))
        return -logsigmoid(BETA * (sums(chosen) - sums(rejected) - reference_lead)).mean()
    if objective == "simpo":
        return -logsigmoid(BETA * (means(chosen) - means(rejected)) - SIMPO_MARGIN).mean()
    assert objective == "orpo"
    lead_in_log_odds = log_odds(means(chosen)) - log_odds(means(rejected))
    return chosen_nll - BETA * logsigmoid(lead_in_log_odds).mean()


def sampled_loss(model: nn.Module, groups: list[tuple[Row, list[list[int]]]], teacher: nn.Module | None) -> Tensor:
    """Return the loss of distillation, or without a teacher of GRPO, by the formulas in docs/rewards.md."""
    samples = [(row, reply) for row, replies in groups for reply in replies]
    log_probs = [log_probs_of(model, *sample) for sample in samples]
    if teacher:
        advantages = torch.cat([log_probs_of(teacher, *sample) for sample in samples]) - torch.cat(log_probs)
    else:
        rewards = torch.tensor([[sum(reply) % 5.0 for reply in replies] for _, replies in groups])
        by_reply = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        advantages = by_reply.flatten().repeat_interleave(torch.tensor(list(map(len, log_probs))))
    policy = torch.cat(log_probs)
    return -(advantages.detach() * (policy - policy.detach()).exp()).mean()


def sums(log_probs: list[Tensor]) -> Tensor:
    return torch.stack([reply.sum() for reply in log_probs])


def means(log_probs: list[Tensor]) -> Tensor:
    return torch.stack([reply.mean() for reply in log_probs])


def log_odds(log_probs: Tensor) -> Tensor:
    return log_probs - torch.log1p(-log_probs.exp())


def greedy_replies(model: nn.Module, rows: list[Row]) -> list[str]:
    """Return the model's greedy reply to each row's prompt."""
    replies = []
    for row in rows:
        stop_ids = [row.tokenizer.eos_token_id, END_OF_TURN]
        output = model.generate(**row.inputs, do_sample=False, max_new_tokens=REPLY_TOKENS, eos_token_id=stop_ids)
        replies.append(row.tokenizer.decode(output[0, row.inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return replies
