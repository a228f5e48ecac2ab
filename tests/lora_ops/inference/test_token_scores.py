"""Every runner scores a prompt's tokens as one plain forward pass does, and holds only a few rows of logits."""

import pytest
import torch

from lora_ops.inference.sampling import Sampling
from tests.lora_ops.inference.helpers import generator_for, limit, random_prompts, record_steps
from tests.lora_ops.inference.test_families import mamba
from tests.models import DEVICE, family_peft, tiny_peft

MODELS = {
    "fused": lambda: family_peft("llama"),
    "recurrent with experts": lambda: family_peft("qwen3_5_moe_text"),
    "batched": lambda: tiny_peft("gpt2"),
    "one at a time": mamba,
    "aLoRA": lambda: tiny_peft(lora={"alora_invocation_tokens": [9, 10]}),
}


def scores_of(generator, prompts, before_step=lambda: None):
    """Return each prompt's tokens with those of its reply, and all their scores. The first prompt asks for none."""
    scored = Sampling(max_tokens=3, top_log_probs=2, scores_prompt=True)
    generator.add(prompts[0], Sampling(max_tokens=9))
    found = {generator.add(prompt, scored): (list(prompt), []) for prompt in prompts}
    while generator.has_work:
        before_step()
        for token in generator.step():
            if token.request in found:
                token_ids, scores = found[token.request]
                token_ids.append(token.token_id)
                scores += [*token.prompt_scores, token.score]
    return found.values()


@torch.no_grad()
def assert_plain_scores(model, token_ids, scores):
    expected = model(input_ids=torch.tensor([token_ids[:-1]], device=DEVICE)).logits[0].log_softmax(1).cpu()
    assert [score.token_id for score in scores] == token_ids[1:]
    for score, row in zip(scores, expected, strict=True):
        assert score.log_prob == pytest.approx(row[score.token_id].item(), abs=1e-4)
        assert [token_id for token_id, _ in score.likeliest] == row.topk(2).indices.tolist()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.filterwarnings("ignore:mlkit is using")
@pytest.mark.slow
def test_scores_equal_those_of_one_forward_pass(kind):
    model = MODELS[kind]()
    generator = limit(generator_for(model, warn=lambda message: None), max_rows=4, step_tokens=32)
    steps = record_steps(generator)
    for token_ids, scores in scores_of(generator, [*random_prompts([12, 1], prefix=range(7, 17)), [5]]):
        assert_plain_scores(model, token_ids, scores)
    if not generator._runner.takes_one_sequence:
        assert max(sum(chunk.logit_count for chunk in chunks) for chunks in steps) < 2 * 4


def test_a_prompt_that_starts_again_is_scored_once():
    model = family_peft("llama")
    generator = limit(generator_for(model), max_rows=4, step_tokens=32)
    steps = record_steps(generator)

    def lose_the_cache():
        if len(steps) == 3:
            generator._scheduler.restart()

    ((token_ids, scores),) = scores_of(generator, random_prompts([25]), lose_the_cache)
    assert_plain_scores(model, token_ids, scores)
