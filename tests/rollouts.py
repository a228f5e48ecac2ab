"""Records what a run samples and which gradients it applies, and has a small reward file."""

from pathlib import Path
from typing import NamedTuple

import torch

from lora_ops.training.optimizer import Optimizer
from lora_ops.training.rollouts.sampler import GroupSampler
from tests.models import tiny_model
from tests.tokenizer import VOCABULARY, byte_tokenizer
from tests.workspace import write_jsonl

REWARDS = '''
def by_ids(completion_ids, **columns):
    return [sum(ids) % 5 for ids in completion_ids]

def by_row(completions, level, **columns):
    """Row 0 has equal rewards, and row 1 none for some replies."""
    values = [len(each[0]["content"]) * number for each, number in zip(completions, level)]
    return [None if number == 1 and value % 2 else value for value, number in zip(values, level)]
'''
SMALL = {"group_size": 4, "max_tokens": 6, "batch_size": 3, "device": "cpu"}


def write_rewards(source=REWARDS, name="rewards.py"):
    Path(name).write_text(source)


def write_prompts(count=6, name="prompts.jsonl"):
    rows = [{"prompt": [{"role": "user", "content": f"Say {n}, please"}], "level": n} for n in range(count)]
    write_jsonl(Path(name), rows)
    return rows


def save_model_that_stops(folder, **overrides):
    """Save a model that ends about half of its replies within a few tokens."""
    model = tiny_model(**{"vocab_size": VOCABULARY, "attention_bias": True} | overrides)
    tokenizer = byte_tokenizer(eos="<|im_end|>")
    model.model.embed_tokens.weight.data[:, 0] = 10
    model.lm_head.weight.data[tokenizer.eos_token_id, 0] = 0.9
    model.lm_head.weight.data[model.config.eos_token_id, 0] = -9
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def record_groups(monkeypatch):
    """Return a list that gets the groups of each step and validation."""
    recorded = []
    sample = GroupSampler.sample

    def sample_and_record(*arguments, **options):
        recorded.append(sample(*arguments, **options))
        return recorded[-1]

    monkeypatch.setattr(GroupSampler, "sample", sample_and_record)
    return recorded


class Update(NamedTuple):
    weights: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]


def record_updates(monkeypatch):
    """Return a list that gets the adapter before each step, with its gradient before clipping."""
    updates = []
    step = Optimizer.step

    def record_and_step(optimizer, learning_rate):
        parameters = optimizer.parameters.items()
        weights = {name: each.detach().clone() for name, each in parameters}
        updates.append(Update(weights, {name: each.grad.clone() for name, each in parameters}))
        return step(optimizer, learning_rate)

    monkeypatch.setattr(Optimizer, "step", record_and_step)
    return updates


def flattened(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])
