"""A local model replies as transformers does, and reuses the weights and the KV caches that it has loaded."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from session_ops.backends import model_cache
from session_ops.backends.interface import ReplyText
from tests.models import FAMILIES, tiny_model
from tests.tokenizer import VOCABULARY, byte_tokenizer
from tests.workspace import chat, save_model


def by_transformers(model, adapter, *texts):
    """Return the greedy reply of plain transformers and PEFT to a chat whose `texts` begin with the user's."""
    reference = AutoModelForCausalLM.from_pretrained(model)
    if adapter:
        reference = PeftModel.from_pretrained(reference, adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter or model)
    messages = chat(*texts)["messages"]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    config = GenerationConfig.from_pretrained(adapter or model, max_new_tokens=12, do_sample=False)
    tokens = reference.generate(**inputs, generation_config=config)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "sizes", "options"),
    [("llama", {}, {}), ("mistral", {"sliding_window": 9}, {"dora": True}), ("gpt2", {"template": None}, {})],
)
def test_greedy_turns_equal_transformers_and_reuse_the_cache(
    train, create, say, tmp_path, architecture, sizes, options
):
    model = save_model(tmp_path / "model", architecture, **sizes)
    adapter = train(model=model, max_steps=2, **options).result["adapter"]
    session = create(adapter=adapter)
    texts = []
    reusable_tokens = 0
    for prompt in ("Say 1", "Say 2", "And 3"):
        result = say(session, prompt).result
        texts.append(prompt)
        assert result["text"] == by_transformers(model, adapter, *texts)
        assert reusable_tokens <= result["cached_tokens"] < result["prompt_tokens"]
        texts.append(result["text"])
        reusable_tokens = result["prompt_tokens"] - 1


@pytest.mark.slow
def test_adapters_share_a_base_and_nothing_else(train, create, say, model):
    model_cache._bases.clear()
    a = train(output="a", seed=1, lr=0.05).result["adapter"]
    b = train(output="b", seed=2, lr=0.05).result["adapter"]
    first = say(create(adapter=a), "Say 1", compare=True).result
    second = say(create(adapter=b), "Say 1", compare=True).result
    assert second["text"] != first["text"]
    assert second["text"] == by_transformers(model, b, "Say 1")
    assert second["cached_tokens"] == 0
    assert second["base"]["text"] == by_transformers(model, None, "Say 1")
    (base,) = model_cache._bases.values()
    heads = [each.generator._runner._heads[None].module for each in base.variants.values()]
    assert {head.weight.data_ptr() for head in heads} == {base.model.lm_head.weight.data_ptr()}

    session = create(adapter=a)
    assert say(create(adapter=a), "Say 1").result["cached_tokens"] == first["prompt_tokens"] - 1
    train(output="a", seed=2, lr=0.05, overwrite=True)
    assert say(session, "Say 1").result["text"] == second["text"]


def test_an_adapter_with_whole_weights_leaves_the_base_alone(create, say, model):
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(target_modules=["q_proj"]))
    torch.nn.init.normal_(tuned.get_input_embeddings().weight)
    tuned.save_pretrained("whole", save_embedding_layers=True)
    result = say(create(adapter="whole"), "Hi", compare=True).result
    assert result["text"] != result["base"]["text"]
    assert result["base"]["text"] == by_transformers(model, None, "Hi")


@pytest.mark.slow
def test_loaded_models_are_bounded(create, say, tmp_path):
    for number in range(model_cache.MAX_BASES + 1):
        say(create(model=save_model(tmp_path / str(number))), "Hi")
    assert len(model_cache._bases) == model_cache.MAX_BASES


@pytest.mark.slow
def test_sampling_stop_strings_and_the_limit(create, say):
    def sample(**options):
        return say(create(), "Hi", temperature=1.5, top_p=0.9, max_tokens=30, **options).result

    drawn = sample(seed=1)
    assert sample(seed=1)["text"] == drawn["text"]
    assert sample(seed=2)["text"] != drawn["text"]
    assert drawn["finish_reason"] == "length"
    assert drawn["completion_tokens"] == 30

    stop = next(letter for letter in drawn["text"][3:] if letter.isascii() and letter.isalnum())
    stopped = sample(seed=1, stop=stop)
    assert stopped["text"] == drawn["text"].partition(stop)[0]
    assert stopped["finish_reason"] == "stop"


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_what_is_streamed_is_the_reply(pieces, stops):
    streamed = []
    reply = ReplyText(stops, streamed.append)
    for piece in pieces:
        if not reply.stopped:
            reply.grow_to(reply.text + piece)
    reply.finish()
    assert "".join(streamed) == reply.text
    assert not any(stop in reply.text for stop in stops)


def test_overflow_drops_the_oldest_turns_and_keeps_the_system_prompt(mlkit, create, say):
    session = create(system="S" * 100)
    results = [say(session, letter * 120).result for letter in "abcd"]
    assert [each["dropped_turns"] for each in results] == [[], [], [1], [1, 2]]
    assert 100 + 2 * 120 < results[3]["prompt_tokens"] <= 500
    assert "2 turns" in results[3]["warnings"][0]
    assert say(session, "e" * 420).error(2)["code"] == "prompt_too_long"
    assert mlkit("session show", session).result["turns"] == 4


@pytest.mark.slow
def test_a_conversation_follows_its_adapter_to_another_base(train, create, say, tmp_path):
    session = create(adapter=train(max_steps=1).result["adapter"])
    other = save_model(tmp_path / "other", num_hidden_layers=3)
    adapter = train(model=other, max_steps=1, overwrite=True).result["adapter"]
    assert say(session, "Hi").result["text"] == by_transformers(other, adapter, "Hi")


@pytest.mark.slow
def test_a_model_that_computes_in_float32_is_held_in_its_stored_dtype(train, create, say, tmp_path):
    folder = tmp_path / "hybrid"
    tiny_model("lfm2", vocab_size=VOCABULARY, **FAMILIES["lfm2"]).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    adapter = train(model=folder, lr=0.05).result["adapter"]
    reply = say(create(adapter=adapter, device="cpu"), "Hi").result
    assert reply["device"] == "cpu, float32"

    weights = dict(next(reversed(model_cache._bases.values())).model.named_parameters())
    assert weights["model.layers.0.conv.in_proj.weight"].dtype == torch.bfloat16
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).save_pretrained(folder)
    assert reply["text"] == by_transformers(folder, adapter, "Hi")
