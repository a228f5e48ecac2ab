"""Defines the `Generator`, through which `predict`, `eval`, validation, sessions and the endpoint all generate.

generator = Generator({None: loaded_model}, warn)
request = generator.add(prompt, Sampling(max_tokens=64, stop_ids=[2]))
while generator.has_work:
    for token in generator.step():
        print(token.request, token.token_id)
"""

import gc
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lora_ops.data.image_tokens import image_runs, with_placeholders
from lora_ops.engine.budget import free_bytes
from lora_ops.engine.images import rope_axes
from lora_ops.engine.meter import PeakMeter
from lora_ops.failures import is_out_of_memory
from lora_ops.inference.choice_of_runner import runner_for
from lora_ops.inference.generation_config import ignored_settings
from lora_ops.inference.prefix_cache import PrefixCache
from lora_ops.inference.runner import AdapterName, CacheSpoiled, Chunk
from lora_ops.inference.sampling import Choice, Sampler, Sampling, broken_logits_error, choose_tokens
from lora_ops.inference.scheduler import GrowingSequence, Scheduler
from lora_ops.inference.token_scores import TokenScore, score_tokens
from lora_ops.loading.assembly import LoadedModel
from lora_ops.memory.generation import GenerationFootprint, GenerationLimits
from lora_ops.memory.planner import USABLE_SHARE
from mlkit_core.errors import BadInput, Failed, MlkitError
from mlkit_core.spelling import flag
from mlkit_core.units import counted, format_bytes

RequestId = int
FinishReason = Literal["stop", "length"]

KEPT_TOKENS = 1024
"""By default, the cache keeps this many tokens of finished requests, which is enough for a system prompt."""


class Token(NamedTuple):
    """Holds the token that one step has chosen for one request."""

    request: RequestId
    token_id: int
    log_prob: float
    """This is the model's log-probability at the temperature, or at 1 for a greedy choice, before top-k and top-p."""
    finish_reason: FinishReason | None
    """This is None unless the token is the request's last. A stop token is returned like any other."""
    cached_tokens: int
    """This many of the prompt's tokens were found in the KV cache."""
    entropy: float | None = None
    """This is the entropy of the distribution that the token was drawn from, if the request is a rollout."""
    score: TokenScore | None = None
    """This is None unless the request sets `top_log_probs`."""
    prompt_scores: Sequence[TokenScore] = ()
    """If the request asks for them, its first token has the scores of all the prompt's tokens but the first."""


class Failure(NamedTuple):
    """Says that one request has ended in an error. The other requests go on."""

    request: RequestId
    error: MlkitError


@dataclass
class Completion:
    """Holds a whole reply, with its stop token if it has one."""

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason = "length"
    entropy_sum: float = 0.0
    """For a rollout, this is the sum of its tokens' entropies."""


class _Request(NamedTuple):
    id: RequestId
    sampler: Sampler
    prompt_scores: list[TokenScore]
    """These are collected until the first token is returned."""
    plain_prompt: list[int] | None
    """If the prompt has images, this is the prompt with the model's own placeholders for them."""

    def history(self, sequence: GrowingSequence) -> list[int]:
        """Return the tokens so far, as the sampler's processors take them."""
        if self.plain_prompt is None:
            return sequence.token_ids
        return self.plain_prompt + sequence.token_ids[sequence.prompt_length :]


class _Output(NamedTuple):
    """Holds what a step has found for one sequence."""

    prompt_scores: list[TokenScore]
    choice: Choice | None
    """This is None if the step has not got to the end of the prompt."""
    score: TokenScore | None


class Generator:
    """Generates replies for requests that join and leave one running batch.

    The models are variants of one base model, with different adapters or none. They must be in eval mode, and must not
    change while the generator is in use. Without `memory_bytes`, it may take what the device has free.
    """

    def __init__(
        self,
        models: Mapping[AdapterName, LoadedModel],
        warn: Callable[[str], None],
        *,
        memory_bytes: int | None = None,
        kept_tokens: int = KEPT_TOKENS,
        meter: PeakMeter | None = None,
    ) -> None:
        engine = next(iter(models.values())).engine
        self._configs = {name: model.engine.model.generation_config for name, model in models.items()}
        self._engine = engine
        self._spec = engine.spec
        self._device = engine.model.device
        self._dtype = engine.compute_dtype()
        self._warn = warn
        self._meter = meter
        for name in sorted({name for config in self._configs.values() for name in ignored_settings(config)}):
            warn(f"The model's generation config sets {name}, which mlkit does not apply.")

        with torch.no_grad():
            self._runner = runner_for(models, warn)
        setup = engine.footprint(None).setup
        self._footprint = GenerationFootprint(setup, self._runner.slot_bytes, self._runner.state_bytes)
        self._given_bytes = memory_bytes
        self._memory_bytes = self._available_bytes()
        limits = self._footprint.limits_within(self._memory_bytes)
        cache = PrefixCache(limits.cache_tokens, kept_tokens, limits.saved_states)
        self._scheduler = Scheduler(self._runner, self._spec, limits, cache)
        self._allocated_slots = cache.slot_count
        self._requests: dict[GrowingSequence, _Request] = {}
        self._request_ids = count()

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def renew_budget(self) -> None:
        """Set the limits anew, by the memory that is free now. Call this only while there are no requests."""
        self._memory_bytes = self._available_bytes()
        self._set_limits(self._footprint.limits_within(self._memory_bytes))

    def add(self, prompt: Sequence[int], sampling: Sampling, adapter: AdapterName = None) -> RequestId:
        """Queue a request. Its reply ends early if it fills the model's context."""
        context_length = self._spec.max_positions or sys.maxsize
        if not 0 < len(prompt) < context_length:
            message = f"The prompt has {counted(len(prompt), 'token')}, so the model cannot continue it."
            raise BadInput("bad_prompt", message, "Give a prompt that is neither empty nor as long as the context.")
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, context_length - len(prompt)))
        has_images = min(prompt) < 0
        # A penalty on repeated tokens sees an image as transformers' does.
        plain_prompt = with_placeholders(prompt, self._engine.model.config.image_token_id) if has_images else None
        sampler = Sampler(sampling, self._configs[adapter], plain_prompt or prompt, self._device)
        logits_from = 0 if sampling.scores_prompt else len(prompt) - 1
        sequence = GrowingSequence(list(prompt), len(prompt), adapter, logits_from)
        if has_images:
            self._lay_out_images(sequence)
        request = _Request(next(self._request_ids), sampler, prompt_scores=[], plain_prompt=plain_prompt)
        self._requests[sequence] = request
        self._scheduler.waiting.append(sequence)
        return request.id

    def cancel(self, request: RequestId) -> None:
        """End a request now. It is fine if the request has ended already."""
        for sequence, each in list(self._requests.items()):
            if each.id == request:
                self._remove(sequence)

    @torch.no_grad()
    def step(self) -> list[Token | Failure]:
        """Run the model once, and return a token for each request that has got past its prompt."""
        if not self.has_work:
            return []
        try:
            scheduled = self._scheduler.schedule()
            if not scheduled:
                return [] if self._enlarge_cache() else [self._refuse_oldest()]
            outputs = self._compute(scheduled)
        except BaseException as error:
            self._scheduler.restart()
            if isinstance(error, CacheSpoiled) or (is_out_of_memory(error) and self._use_less_memory()):
                return []
            raise

        for sequence, output in outputs.items():
            self._scheduler.note_computed(sequence)
            self._requests[sequence].prompt_scores.extend(output.prompt_scores)
        return [self._append(sequence, each.choice, each.score) for sequence, each in outputs.items() if each.choice]

    def complete(
        self, requests: Iterable[tuple[Sequence[int], Sampling]], before_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Completion]]:
        """Yield the index and the completion of each prompt as it finishes. Raise the first error of any of them."""
        unsent = enumerate(requests)
        unfinished: dict[RequestId, tuple[int, Completion]] = {}
        while True:
            # Requests are added only shortly before their turn, since a file may hold millions.
            wanted = 2 * self._scheduler.limits.max_rows - len(unfinished)
            for index, (prompt, sampling) in islice(unsent, max(0, wanted)):
                unfinished[self.add(prompt, sampling)] = (index, Completion())
            if not unfinished:
                return
            before_step()
            for result in self.step():
                if isinstance(result, Failure):
                    raise result.error
                _, completion = unfinished[result.request]
                completion.token_ids.append(result.token_id)
                completion.log_probs.append(result.log_prob)
                completion.entropy_sum += result.entropy or 0.0
                if result.finish_reason:
                    completion.finish_reason = result.finish_reason
                    yield unfinished.pop(result.request)

    def _lay_out_images(self, sequence: GrowingSequence) -> None:
        store = self._engine.image_features
        assert store is not None, "A model that is given images needs their features."
        if self._spec.sees_whole_images:
            sequence.whole_images = list(image_runs(sequence.token_ids))
        if self._spec.has_rope_axes:
            sequence.rope_axes = rope_axes(sequence.token_ids, store)

    def _compute(self, scheduled: list[tuple[GrowingSequence, Chunk]]) -> dict[GrowingSequence, _Output]:
        """Run the chunks, choose a token after each that ends its sequence, and score the tokens that need it."""
        chunks = [chunk for _, chunk in scheduled]
        logit_counts = [chunk.logit_count for chunk in chunks]
        cache = self._scheduler.cache
        self._runner.resize(cache.slot_count, cache.capacity)
        self._allocated_slots = cache.slot_count
        watching: AbstractContextManager[None] = nullcontext()
        if self._meter:
            size = self._footprint.step_bytes(sum(len(chunk.token_ids) for chunk in chunks), sum(logit_counts))
            watching = self._meter.watching_generation(size, self._held_bytes())
        # Triton launches its kernels on the current GPU. An index of -1 changes nothing.
        with watching, torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            logits = self._runner.forward(chunks)
            sequences = [sequence for sequence, _ in scheduled]
            choices = self._choose(sequences, logits, logit_counts)
            return {
                sequence: self._output(sequence, own_logits, choices.get(sequence))
                for sequence, own_logits in zip(sequences, logits.split(logit_counts), strict=True)
            }

    def _choose(
        self, sequences: list[GrowingSequence], logits: Tensor, logit_counts: list[int]
    ) -> dict[GrowingSequence, Choice]:
        """Choose the next token of each sequence that has been computed to its end, from the last of its logits."""
        ends = zip(sequences, accumulate(logit_counts), strict=True)
        last_rows = {sequence: end - 1 for sequence, end in ends if not sequence.remaining}
        if not last_rows:
            return {}
        if len(last_rows) < len(logits):
            logits = logits[list(last_rows.values())]
        samplers = [self._requests[sequence].sampler for sequence in last_rows]
        histories = [self._requests[sequence].history(sequence) for sequence in last_rows]
        choices = choose_tokens(logits, samplers, histories)
        return dict(zip(last_rows, choices, strict=True))

    def _output(self, sequence: GrowingSequence, logits: Tensor, choice: Choice | None) -> _Output:
        """Score the tokens that follow a chunk's logits, (tokens, vocabulary), as far as the request asks for it."""
        sampling = self._requests[sequence].sampler.sampling
        top_count = sampling.top_log_probs
        # The logits after one token score the next.
        first = len(sequence.path) - len(logits) + 1
        prompt_ids = sequence.token_ids[first : first + len(logits)]
        prompt_scores = score_tokens(logits[: len(prompt_ids)], prompt_ids, top_count or 0) if prompt_ids else []
        if choice is None or top_count is None:
            return _Output(prompt_scores, choice, score=None)
        (score,) = score_tokens(logits[-1:], [choice.token_id], top_count)
        return _Output(prompt_scores, choice, score)

    def _append(self, sequence: GrowingSequence, choice: Choice, score: TokenScore | None) -> Token | Failure:
        """Add the chosen token to its sequence, and end the request if that was its last."""
        request = self._requests[sequence]
        prompt_scores = request.prompt_scores.copy()
        request.prompt_scores.clear()
        if math.isnan(choice.log_prob) or any(math.isnan(each.log_prob) for each in prompt_scores):
            self._remove(sequence)
            return Failure(request.id, broken_logits_error(self._dtype))
        sequence.token_ids.append(choice.token_id)
        sampling = request.sampler.sampling
        finish_reason: FinishReason | None = None
        if choice.token_id in sampling.stop_ids:
            finish_reason = "stop"
        elif len(sequence.token_ids) - sequence.prompt_length >= sampling.max_tokens:
            finish_reason = "length"
        if finish_reason:
            self._remove(sequence)
        return Token(
            request=request.id,
            token_id=choice.token_id,
            log_prob=choice.log_prob,
            finish_reason=finish_reason,
            cached_tokens=sequence.cached_tokens,
            entropy=choice.entropy if sampling.is_rollout else None,
            score=score,
            prompt_scores=prompt_scores,
        )

    def _remove(self, sequence: GrowingSequence) -> None:
        del self._requests[sequence]
        self._scheduler.remove(sequence)

    def _enlarge_cache(self) -> bool:
        """Give the KV cache some of the steps' memory. Return False if the steps cannot be smaller."""
        limits = self._scheduler.limits
        self._set_limits(self._footprint.with_smaller_steps(limits))
        return self._scheduler.limits != limits

    def _refuse_oldest(self) -> Failure:
        """End the oldest request, whose tokens the cache cannot hold even when it holds no others."""
        sequence = self._scheduler.waiting[0]
        request = self._requests[sequence]
        self._remove(sequence)
        message = (
            f"A prompt and its reply have reached {counted(len(sequence.token_ids), 'token')}, and the "
            f"{format_bytes(max(0, self._memory_bytes))} that generation may use holds a KV cache of only "
            f"{counted(self._scheduler.cache.capacity, 'token')}."
        )
        hint = f"Use shorter prompts, a lower {flag('--max-tokens')}, {flag('--quantize', 'nf4')} or more memory."
        return Failure(request.id, Failed("does_not_fit", message, hint))

    def _use_less_memory(self) -> bool:
        """Shrink the KV cache or the steps, whichever the device had no memory for. Return False if neither can be."""
        cache = self._scheduler.cache
        limits = self._scheduler.limits
        if cache.slot_count > self._allocated_slots:
            capacity = max(self._allocated_slots, cache.slot_count // 2) - 1  # One slot is for padding.
            cache.shrink(self._allocated_slots, capacity)
            smaller = limits._replace(cache_tokens=capacity)
            change = f"a KV cache of {counted(capacity, 'token')}"
        else:
            smaller = limits.halved()
            change = f"batches of {smaller.max_rows}"
        if smaller == limits:
            return False
        self._set_limits(smaller)
        gc.collect()
        self._warn(f"The device ran out of memory, so mlkit goes on with {change}.")
        return True

    def _set_limits(self, limits: GenerationLimits) -> None:
        self._scheduler.limits = limits
        self._scheduler.cache.capacity = limits.cache_tokens

    def _available_bytes(self) -> int:
        if self._given_bytes is not None:
            return self._given_bytes
        return int(USABLE_SHARE * free_bytes(self._device)) + self._runner.held_bytes()

    def _held_bytes(self) -> int:
        states = len(self._scheduler.running) + self._scheduler.cache.saved_states
        return self._runner.held_bytes() + states * self._runner.state_bytes
