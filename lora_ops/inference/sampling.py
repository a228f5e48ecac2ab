"""Chooses each request's next token from its logits, with one wait for the device in a whole step.

A random choice is a race: token i wins if p_i / E_i is highest, where each E_i is exponentially distributed. Rounding
changes the winner only in a near tie. Inverting the cumulative sum instead would shift every unlikely token's interval.
The race is run among groups of tokens and then within the winning group, so a request draws only a few hundred numbers
for each token. It draws them on the host from its own stream, whatever else is in the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lora_ops.engine.head import entropy_of
from lora_ops.inference.generation_config import (
    LogitsProcessor,
    ReplyBounds,
    processors_after_penalty,
    processors_before_penalty,
    sampling_filters,
)
from lora_ops.kernels.rows import upload
from mlkit_core.errors import Failed
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from transformers import GenerationConfig

MIN_TEMPERATURE = 1e-4
"""Any lower temperature is greedy, since dividing by it could overflow."""
GROUP_TOKENS = 256


class Constraint(Protocol):
    """Limits one reply to the tokens that keep it valid."""

    def allowed_after(self, reply: Sequence[int]) -> NDArray[np.bool_]:
        """Return for each token of the vocabulary whether it may come next. From call to call, a reply only grows."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Says how a reply's tokens are chosen, and when it ends."""

    max_tokens: int
    stop_ids: Sequence[int] = ()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """Only this many of the likeliest tokens may be drawn. Zero means all."""
    seed: int | Sequence[int] | None = None
    """None gives other random numbers each time."""
    is_rollout: bool = False
    """A rollout is trained on, so it must come from the model's own distribution. The penalties and filters of the
    model's generation config are not applied to it, and its tokens report their entropy."""
    constraint: Constraint | None = None
    top_log_probs: int | None = None
    """If this is set, each token comes with its score, which lists this many of the likeliest tokens."""
    scores_prompt: bool = False
    """If this is set, the reply's first token also comes with the scores of the prompt's tokens."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE


class Sampler:
    """Holds what one request needs to choose its tokens: its settings, its processors and its random stream."""

    def __init__(
        self, sampling: Sampling, config: "GenerationConfig", prompt: Sequence[int], device: torch.device
    ) -> None:
        self.sampling = sampling
        self.prompt_length = len(prompt)
        if sampling.is_rollout:
            config = _neutral_config()
        bounds = ReplyBounds(prompt, sampling.max_tokens, sampling.stop_ids)
        self.first_processors = processors_before_penalty(config, bounds, device)
        self.repetition_penalty = float(config.repetition_penalty or 1)
        self.later_processors = processors_after_penalty(config, bounds, device)
        self.filters = [] if sampling.is_greedy else sampling_filters(config, device)
        self.random = np.random.default_rng(sampling.seed)
        self._distinct_ids = np.empty(0, np.int64)
        self._tokens_seen = 0

    def penalized_ids(self, history: Sequence[int]) -> NDArray[np.int64]:
        """Return the distinct tokens of the request's history, which only grows, or none if there is no penalty."""
        if self.repetition_penalty != 1:
            self._distinct_ids = np.union1d(self._distinct_ids, np.array(history[self._tokens_seen :], np.int64))
            self._tokens_seen = len(history)
        return self._distinct_ids


@cache
def _neutral_config() -> "GenerationConfig":
    from transformers import GenerationConfig

    return GenerationConfig()


class Choice(NamedTuple):
    token_id: int
    log_prob: float
    """This is the model's log-probability at the temperature, or at 1 for a greedy choice, before any filter.

    It is NaN if the logits were not usable, and `token_id` then means nothing.
    """
    entropy: float | None = None
    """This is the entropy of the same distribution. It may be None unless the request is a rollout."""


def choose_tokens(logits: Tensor, samplers: Sequence[Sampler], histories: Sequence[list[int]]) -> list[Choice]:
    """Choose a token for each row of the logits, (requests, vocabulary). `histories` has each row's tokens so far."""
    device = logits.device
    scores = _processed(logits, [sampler.first_processors for sampler in samplers], histories)
    scores = _with_repetition_penalty(scores, samplers, histories)
    scores = _processed(scores, [sampler.later_processors for sampler in samplers], histories)
    scores = _constrained(scores, samplers, histories)
    # The maximum of anything and NaN is NaN. Some -inf is fine, since that is how a processor forbids a token.
    best_scores, token_ids = scores.max(dim=1)

    if not all(sampler.sampling.is_greedy for sampler in samplers):
        temperatures = [1.0 if each.sampling.is_greedy else each.sampling.temperature for each in samplers]
        divisors = upload(torch.tensor(temperatures, dtype=logits.dtype), device)[:, None]
        is_processed = scores is not logits
        logits = logits / divisors
        scores = scores / divisors if is_processed else logits
        token_ids = _draw_unless_greedy(token_ids, scores, samplers, histories)

    all_log_probs = logits.log_softmax(dim=1)
    log_probs = all_log_probs.gather(1, token_ids[:, None])[:, 0]
    columns = [token_ids, log_probs.where(best_scores.isfinite(), torch.nan)]
    if any(sampler.sampling.is_rollout for sampler in samplers):
        columns.append(entropy_of(all_log_probs))
    on_host = _to_host(torch.stack([column.double() for column in columns], dim=1))
    return [Choice(int(token_id), *others) for token_id, *others in on_host]


def _to_host(values: Tensor) -> list[list[float]]:
    """Read a matrix. Unless tokens are scored, this is the one point in a step at which the host waits for a GPU."""
    return values.tolist()


def _with_repetition_penalty(scores: Tensor, samplers: Sequence[Sampler], histories: Sequence[list[int]]) -> Tensor:
    """Make each row's earlier tokens less likely: divide a positive score by the penalty, and multiply a negative."""
    if all(sampler.repetition_penalty == 1 for sampler in samplers):
        return scores
    ids_by_row = [sampler.penalized_ids(history) for sampler, history in zip(samplers, histories, strict=True)]
    flat_indices = np.concatenate([ids + row * scores.shape[1] for row, ids in enumerate(ids_by_row)])
    penalties = np.repeat([sampler.repetition_penalty for sampler in samplers], [len(ids) for ids in ids_by_row])
    indices = upload(flat_indices, scores.device)
    factors = upload(torch.tensor(penalties, dtype=scores.dtype), scores.device)
    repeated = scores.take(indices)
    return scores.put(indices, torch.where(repeated < 0, repeated * factors, repeated / factors))


def _constrained(scores: Tensor, samplers: Sequence[Sampler], histories: Sequence[list[int]]) -> Tensor:
    """Forbid the tokens that each row's constraint does not allow."""
    if not any(sampler.sampling.constraint for sampler in samplers):
        return scores
    allowed = np.ones(scores.shape, np.bool_)
    for row, (sampler, history) in enumerate(zip(samplers, histories, strict=True)):
        if constraint := sampler.sampling.constraint:
            # A tokenizer may have more tokens than the model has logits.
            allowed[row] = constraint.allowed_after(history[sampler.prompt_length :])[: scores.shape[1]]
    return scores.where(upload(allowed, scores.device), -torch.inf)


def _processed(
    scores: Tensor, processors_by_row: Sequence[list[LogitsProcessor]], histories: Sequence[list[int]]
) -> Tensor:
    """Return the scores, (rows, vocabulary), after each row's processors. If there are none, they are not copied."""
    if not any(processors_by_row):
        return scores
    rows = list(scores.split(1))
    for row, processors in enumerate(processors_by_row):
        if processors:
            history = upload(np.array([histories[row]]), scores.device)
            for processor in processors:
                rows[row] = processor(history, rows[row])
    return torch.cat(rows)


def _draw_unless_greedy(
    likeliest: Tensor, scores: Tensor, samplers: Sequence[Sampler], histories: Sequence[list[int]]
) -> Tensor:
    """Return a token for each row, (rows,), which for a greedy row is its `likeliest`."""
    random_rows = [row for row, sampler in enumerate(samplers) if not sampler.sampling.is_greedy]
    if len(random_rows) == len(samplers):
        return _draw(scores, samplers, histories)
    rows = upload(torch.tensor(random_rows), scores.device)
    drawn = _draw(scores[rows], [samplers[row] for row in random_rows], [histories[row] for row in random_rows])
    return likeliest.index_copy(0, rows, drawn)


def _draw(scores: Tensor, samplers: Sequence[Sampler], histories: Sequence[list[int]]) -> Tensor:
    """Draw a token from each row of the scores, (rows, vocabulary), which are divided by the temperature already."""
    scores = _top_k_and_top_p(scores, [sampler.sampling for sampler in samplers])
    scores = _processed(scores, [sampler.filters for sampler in samplers], histories)
    row_count, vocabulary = scores.shape
    group_count = math.ceil(vocabulary / GROUP_TOKENS)
    padding = group_count * GROUP_TOKENS - vocabulary
    groups = F.pad(scores.softmax(dim=1), (0, padding)).view(row_count, group_count, GROUP_TOKENS)

    draws = np.stack([sampler.random.standard_exponential(group_count + GROUP_TOKENS) for sampler in samplers])
    group_draws, token_draws = upload(draws, scores.device).split([group_count, GROUP_TOKENS], dim=1)
    group = (groups.sum(dim=2) / group_draws).argmax(dim=1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP_TOKENS))[:, 0]
    token_ids: Tensor = (members / token_draws).argmax(dim=1).add(group, alpha=GROUP_TOKENS)
    return token_ids.clamp(max=vocabulary - 1)  # Only a row of NaN can end in the padding.


def _top_k_and_top_p(scores: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Forbid all but each row's top k tokens, and then all but the likeliest of those that together reach top-p."""
    vocabulary = scores.shape[1]
    if any(sampling.top_k for sampling in settings):
        counts = [min(sampling.top_k or vocabulary, vocabulary) for sampling in settings]
        last_ranks = upload(torch.tensor(counts) - 1, scores.device)[:, None]
        scores = _at_least(scores, scores.topk(max(counts), dim=1).values.gather(1, last_ranks))
    if any(sampling.top_p < 1 for sampling in settings):
        # Rounding may take a sum of probabilities to 1 too early, so a row without top-p has no bound at all.
        masses = [sampling.top_p if sampling.top_p < 1 else math.inf for sampling in settings]
        top_p = upload(torch.tensor(masses, dtype=scores.dtype), scores.device)[:, None]
        descending = _descending(scores)
        last_ranks = torch.searchsorted(descending.softmax(dim=1).cumsum(dim=1), top_p).clamp(max=vocabulary - 1)
        scores = _at_least(scores, descending.gather(1, last_ranks))
    return scores


def _at_least(scores: Tensor, lowest: Tensor) -> Tensor:
    """Forbid the tokens whose scores, (rows, vocabulary), are below their row's `lowest`, (rows, 1)."""
    return scores.masked_fill(scores < lowest, -torch.inf)


def _descending(scores: Tensor) -> Tensor:
    """Sort each row. On a CPU, NumPy's vectorized sort is many times as fast as PyTorch's, which also sorts indices."""
    if scores.is_cpu:
        return torch.from_numpy(np.sort(scores.numpy(), axis=1)).flip(1)
    return scores.sort(dim=1, descending=True).values


def broken_logits_error(dtype: torch.dtype) -> Failed:
    """Return the error for a model that computes in `dtype` and gave logits that are not finite."""
    if dtype == torch.float16:
        message = "The model's logits are not finite, most likely because its activations overflow in float16."
        hint = f"Use {flag('--dtype', 'float32')}, or {flag('--dtype', 'bfloat16')} if float32 does not fit."
    else:
        message = "The model's logits are not finite, so it cannot write a reply."
        hint = "Check the weights of the model and of its adapter for NaN or infinite values."
    return Failed("non_finite_logits", message, hint)
