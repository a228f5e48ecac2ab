"""One reply, by transformers' own `generate`, so that greedy output equals its."""

import inspect
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from lora_ops.kernels.reference.attention import SDPA_BACKENDS

MIN_TEMPERATURE = 1e-4
"""Any lower temperature is greedy; dividing by it would overflow."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None


def stop_token_ids(generation_config: Any, tokenizer: Any) -> list[int]:
    ends = generation_config.eos_token_id
    return sorted({*([ends] if isinstance(ends, int) else ends or ()), tokenizer.eos_token_id} - {None})


def add_stop_tokens(generation_config: Any, token_ids: set[int]) -> None:
    """Make generation stop on the tokens that the replies were taught to end with."""
    known = generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if new := sorted(token_ids - set(known)):
        generation_config.eos_token_id = known + new
        generation_config._from_model_config = False


def generate(
    model: Any,
    prompt: list[int],
    decoding: Decoding,
    stop_ids: list[int],
    cache: Any = None,
    should_stop: Callable[[list[int]], bool] = lambda tokens: False,
) -> list[int]:
    """The new tokens. `cache` may hold the start of the prompt, and `should_stop` sees the new tokens after each."""

    def criterion(ids: torch.Tensor, scores: Any) -> torch.Tensor:
        return torch.tensor([should_stop(ids[0, len(prompt) :].tolist())], device=ids.device)

    sampling = {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
    torch.manual_seed(secrets.randbits(53) if decoding.seed is None else decoding.seed)
    ids = torch.tensor([prompt], device=model.device)
    with torch.inference_mode(), sdpa_kernel(SDPA_BACKENDS):
        tokens = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            **{cache_argument(model): cache},
            max_new_tokens=decoding.max_tokens,
            eos_token_id=stop_ids,
            pad_token_id=0,
            stopping_criteria=[criterion],
            **sampling if decoding.temperature >= MIN_TEMPERATURE else {"do_sample": False},
        )
    return list(tokens[0, len(prompt) :].tolist())


def cache_argument(model: Any) -> str:
    """transformers is renaming it."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
