"""Tokens are drawn with the right probabilities, from each request's own random stream."""

import math

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from lora_ops.inference.sampling import Sampler, Sampling, choose_tokens
from tests.lora_ops.inference.helpers import by_transformers, generator_for, random_prompts, replies, run_to_end
from tests.models import tiny_peft

CPU = torch.device("cpu")
PROMPTS = random_prompts([1, 6, 11])


def sampler(config=None, **sampling):
    return Sampler(Sampling(max_tokens=1, **sampling), config or GenerationConfig(), prompt=[0], device=CPU)


def choose(logits, samplers):
    return choose_tokens(logits.expand(len(samplers), -1), samplers, [[0]] * len(samplers))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (2, 5, 1), (1, 0, 0.6), (1.5, 9, 0.8)]
)
def test_tokens_are_drawn_as_often_as_transformers_filters_say(temperature, top_k, top_p):
    # The likely tokens lie in three groups of the vocabulary, the last of which is not full.
    logits = torch.full((1, 700), -20.0)
    logits[0, 5::60] = torch.randn(12, generator=torch.Generator().manual_seed(0))
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 700)(None, logits / temperature))
    expected = scores.softmax(dim=1)[0].numpy()

    draws = 6000
    choices = choose(logits, [sampler(temperature=temperature, top_k=top_k, top_p=top_p, seed=0)] * draws)
    counts = np.bincount([choice.token_id for choice in choices], minlength=700)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected) + 1).all()
    unfiltered = (logits[0] / temperature).log_softmax(dim=0)
    assert choices[0].log_prob == pytest.approx(unfiltered[choices[0].token_id].item(), abs=1e-5)


def test_rows_with_different_settings_share_a_step():
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    settings = [{}, {"temperature": 2}, {"temperature": 2, "top_k": 3}, {"temperature": 0.7, "top_p": 0.5}]
    together = choose(logits, [sampler(seed=1, **each) for each in settings])
    assert together == [choose(logits, [sampler(seed=1, **each)])[0] for each in settings]
    assert together[0].token_id == logits.argmax()


def test_a_generation_configs_min_p_narrows_a_random_choice():
    logits = torch.tensor([[0.0, -0.5, -2.0, -2.0]])
    choices = choose(logits, [sampler(GenerationConfig(do_sample=True, min_p=0.3), temperature=1, seed=0)] * 200)
    assert {choice.token_id for choice in choices} == {0, 1}


@pytest.mark.parametrize("broken", [[1.0, math.nan], [1.0, math.inf], [-math.inf, -math.inf]], ids=str)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}], ids=str)
def test_logits_that_are_not_finite_are_noticed_in_their_own_row(broken, sampling):
    logits = torch.tensor([broken, [-math.inf, 2.0]])
    bad, good = choose_tokens(logits, [sampler(**sampling), sampler(**sampling)], [[0], [0]])
    assert math.isnan(bad.log_prob)
    assert good.token_id == 1
    assert good.log_prob == 0.0


def test_a_request_with_broken_logits_fails_alone():
    model = tiny_peft()
    expected = by_transformers(model, [[5, 6]], stop_ids=[])
    generator = generator_for(model)
    model.get_input_embeddings().weight.data[1] = math.nan
    broken, fine = (generator.add(prompt, Sampling(max_tokens=8)) for prompt in ([1, 6], [5, 6]))
    results = run_to_end(generator)
    assert results[broken].code == "non_finite_logits"
    assert [results[fine]] == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_tokens_that_a_logits_processor_forbids_are_no_error(temperature):
    model = tiny_peft()
    model.generation_config.suppress_tokens = [token for token in range(97) if token != 11]
    assert replies(generator_for(model), [[5, 6]], temperature=temperature) == [[11] * 8]


def test_a_seed_repeats_a_reply_and_no_seed_does_not():
    generator = generator_for(tiny_peft())
    for seed in (1, 1, 2, None, None):
        generator.add([5, 6], Sampling(max_tokens=12, temperature=1, seed=seed))
    first, again, *others = map(tuple, run_to_end(generator).values())
    assert first == again
    assert len({first, *others}) == 4


@pytest.mark.parametrize(
    "setting",
    [
        "repetition_penalty",
        "encoder_repetition_penalty",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
        "min_length",
        "min_new_tokens",
        "bad_words_ids",
        "sequence_bias",
        "suppress_tokens",
        "begin_suppress_tokens",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "exponential_decay_length_penalty",
    ],
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_generation_configs_setting_is_applied_as_transformers_does(setting):
    model = tiny_peft()
    endless = by_transformers(model, PROMPTS, 16, stop_ids=[])
    stop_ids = [endless[1][2]]
    prompts = [*PROMPTS, PROMPTS[0] + endless[0][:2]]  # The reply to the last one repeats tokens of its prompt.
    usual = by_transformers(model, prompts, 16, stop_ids)
    values = {
        "repetition_penalty": 3.0,
        "encoder_repetition_penalty": 3.0,
        "no_repeat_ngram_size": 1,
        "encoder_no_repeat_ngram_size": 1,
        "min_length": 15,
        "min_new_tokens": 6,
        "bad_words_ids": [endless[2][:2]],
        "sequence_bias": [[endless[2][:2], -50.0]],
        "suppress_tokens": [endless[2][0]],
        "begin_suppress_tokens": [endless[2][0]],
        "forced_bos_token_id": 1,
        "forced_eos_token_id": 1,
        "exponential_decay_length_penalty": (1, 3.0),
    }
    setattr(model.generation_config, setting, values[setting])
    expected = by_transformers(model, prompts, 16, stop_ids)
    assert expected != usual
    assert replies(generator_for(model), prompts, max_tokens=16, stop_ids=stop_ids) == expected


def test_a_setting_that_is_not_applied_is_named():
    model = tiny_peft()
    model.generation_config.num_beams = 4
    warnings = []
    generator_for(model, warn=warnings.append)
    assert warnings == ["The model's generation config sets num_beams, which mlkit does not apply."]
