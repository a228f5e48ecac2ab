"""A recorded decoding step gives what the plain one does, and is dropped with a warning if it does not."""

import pytest
import torch

from lora_ops.inference.fused import replay
from lora_ops.inference.fused.runner import FusedRunner
from lora_ops.inference.generator import Generator
from lora_ops.inference.sampling import Sampling
from tests.lora_ops.inference.helpers import (
    by_transformers,
    completions,
    fail_on_warning,
    generator_for,
    loaded,
    random_prompts,
    run_to_end,
    sharing_weights,
)
from tests.models import family_peft, slow_except_llama

STATIC_FAMILIES = ["llama", "qwen2", "qwen3", "gemma2", "gemma4_text", "phi3", "granite", "olmo3", "ministral3"]
PROMPTS = random_prompts([5, 9, 70])


def sample(generator, max_tokens=20):
    return completions(generator, PROMPTS, max_tokens=max_tokens, stop_ids=(), temperature=1.0)


def without_replay(model, max_tokens=20):
    generator = generator_for(model)
    generator._runner._replayer = None
    return sample(generator, max_tokens)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-5)


@pytest.fixture
def plain_steps(monkeypatch):
    """Return a list that grows by one whenever Python runs the layers."""
    calls = []
    run_layers = FusedRunner._run_layers
    monkeypatch.setattr(FusedRunner, "_run_layers", lambda *arguments: calls.append(1) or run_layers(*arguments))
    return calls


@pytest.mark.parametrize("family", slow_except_llama(STATIC_FAMILIES))
def test_replayed_steps_equal_plain_ones(family, plain_steps):
    model = family_peft(family)
    found = sample(generator_for(model))
    # Beside the steps before the recording, Python runs the prompts, the recording itself and its check.
    assert len(plain_steps) <= replay.STEPS_BEFORE_RECORDING + 4
    assert_same(found, without_replay(model))


def test_a_step_with_several_adapters_is_replayed(plain_steps):
    first = family_peft("llama")
    models = {"first": first, "second": sharing_weights(first), None: sharing_weights(first).unload()}
    generator = Generator({name: loaded(model) for name, model in models.items()}, fail_on_warning)
    for name in models:
        generator.add(PROMPTS[0], Sampling(max_tokens=20), name)
    found = list(run_to_end(generator).values())
    assert len(plain_steps) <= replay.STEPS_BEFORE_RECORDING + 4
    assert found == [by_transformers(model, PROMPTS[:1], 20, stop_ids=[])[0] for model in models.values()]


@pytest.mark.slow
def test_a_recording_does_not_outlive_the_caches_tensors(plain_steps):
    model = family_peft("llama")
    generator = generator_for(model)
    found = sample(generator, max_tokens=120)
    assert generator._scheduler.cache.slot_count > 400  # The cache has grown twice on the way.
    assert len(plain_steps) < 40
    assert_same(found, without_replay(model, max_tokens=120))


def test_a_recording_that_ignores_its_inputs_is_dropped(monkeypatch):
    model = family_peft("llama")
    monkeypatch.setattr(replay, "copy_each", lambda targets, sources: None)
    warnings = []
    found = sample(generator_for(model, warn=warnings.append))
    (warning,) = warnings
    assert "gave another result" in warning
    assert_same(found, without_replay(model))


def test_a_step_that_cannot_be_recorded_runs_plainly(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("operation not permitted when stream is capturing")

    model = family_peft("llama")
    monkeypatch.setattr(replay, "_CudaGraph" if torch.cuda.is_available() else "_CallList", refuse)
    warnings = []
    found = sample(generator_for(model, warn=warnings.append))
    (warning,) = warnings
    assert "could not be recorded" in warning
    assert_same(found, without_replay(model))
