"""Tests that adapters pass between mlkit and PEFT: on multimodal classes, on experts and with embeddings."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.lora_ops.saved_files import read_json, read_tensors
from tests.models import FAMILIES, MULTIMODAL
from tests.tokenizer import VOCABULARY, byte_tokenizer
from tests.workspace import save_model, write_jsonl

pytestmark = pytest.mark.slow

TEXT = "The quick brown fox."
REPLY_TOKENS = 8


@pytest.fixture
def text(tmp_path):
    return write_jsonl(tmp_path / "text.jsonl", [{"text": TEXT}])


@pytest.fixture
def loss(mlkit, text):
    """Return a function that gives mlkit's loss on `TEXT` for a model or an adapter."""
    return lambda **source: mlkit("optimize eval", data=text, dtype="float32", **source).result["loss"]


def plain_loss(model):
    """Return transformers' own loss on `TEXT`, followed by the EOS token as in mlkit."""
    tokenizer = byte_tokenizer()
    ids = torch.tensor([[*tokenizer(TEXT)["input_ids"], tokenizer.eos_token_id]])
    with torch.no_grad():
        return float(model.eval()(input_ids=ids, labels=ids, use_cache=False).loss)


def plain_reply(model, adapter_folder):
    """Return transformers' greedy reply to "Hi", with the adapter's chat template and stop tokens."""
    tokenizer = AutoTokenizer.from_pretrained(adapter_folder)
    messages = [{"role": "user", "content": "Hi"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    stop_ids = GenerationConfig.from_pretrained(adapter_folder).eos_token_id
    tokens = model.eval().generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, eos_token_id=stop_ids)
    prompt_length = inputs["input_ids"].shape[1]
    return tokenizer.decode(tokens[0, prompt_length:], skip_special_tokens=True).strip()


def session_replies(mlkit, adapter_folder):
    """Return a new session's replies to "Hi": first the adapter's, and then its base model's."""
    session = mlkit("session create", adapter=adapter_folder, dtype="float32").result["session_id"]
    result = mlkit("session generate", session, "Hi", no_worker=True, max_tokens=REPLY_TOKENS, compare=True).result
    return result["text"].strip(), result["base"]["text"].strip()


def plain_replies(base, adapter_folder):
    """Return the replies that `session_replies` should give, from plain transformers and PEFT."""
    base_reply = plain_reply(base, adapter_folder)
    tuned_reply = plain_reply(PeftModel.from_pretrained(base, adapter_folder), adapter_folder)
    assert tuned_reply != base_reply, "The adapter changes nothing, so a session could ignore it unnoticed."
    return tuned_reply, base_reply


def round_to_nf4(model):
    """Give each matrix of the layers, but not the routers, the values that its NF4 form stands for."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in model.model.layers.named_parameters():
        if "_proj" in name:
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(dequantize_4bit(*quantize_4bit(matrix, compress_statistics=True, quant_type="nf4")))


def load_saved_class(folder):
    """Load a model as the class that its config.json names, which for a multimodal one includes the towers."""
    class_name = read_json(Path(folder, "config.json"))["architectures"][0]
    return getattr(transformers, class_name).from_pretrained(folder)


def foreign_adapter(base, **options):
    """Return the model with a random adapter that PEFT alone has made."""
    torch.manual_seed(0)
    options.setdefault("init_lora_weights", False)
    return get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("family", MULTIMODAL)
@pytest.mark.exhaustive
def test_a_multimodal_checkpoint_trains_its_language_model_for_the_class_that_it_names(
    train, mlkit, loss, tmp_path, family
):
    model = save_model(tmp_path / "model", family)
    assert train(model=model, targets="q_proj,v_proj,down_proj").result["path"] == "fused"
    assert all("language_model" in name for name in load_file("out/adapter_model.safetensors"))
    tuned = loss(adapter="out")
    assert tuned != pytest.approx(loss(model=model), rel=1e-3)
    assert plain_loss(PeftModel.from_pretrained(load_saved_class(model), "out")) == pytest.approx(tuned, rel=1e-4)

    assert mlkit("optimize merge", adapter="out", output="merged").code == 0
    assert load_file("merged/model.safetensors").keys() == load_file(model / "model.safetensors").keys()
    assert plain_loss(load_saved_class("merged")) == pytest.approx(tuned, rel=1e-4)
    assert session_replies(mlkit, "out") == plain_replies(load_saved_class(model), "out")


@pytest.mark.parametrize(
    ("family", "load", "older_names"),
    [
        ("qwen3_5", AutoModelForCausalLM.from_pretrained, {}),  # mlkit used to load the bare language model.
        ("qwen3_5", load_saved_class, {}),
        ("gemma3", load_saved_class, {}),  # This one has adapters in the vision tower.
        (
            "gemma3",
            load_saved_class,
            {".model.language_model.": ".language_model.model.", ".model.model.vision": ".model.vision"},
        ),
    ],
)
@pytest.mark.exhaustive
def test_an_adapter_made_on_any_class_loads_and_trains_further(train, loss, tmp_path, family, load, older_names):
    model = save_model(tmp_path / "model", family)
    peft_model = foreign_adapter(load(model), target_modules=["q_proj", "down_proj"])
    peft_model.save_pretrained("foreign")
    tensors = read_tensors("foreign/adapter_model.safetensors")
    for old, new in older_names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, "foreign/adapter_model.safetensors")
    assert loss(adapter="foreign") == pytest.approx(plain_loss(peft_model), rel=1e-4)
    assert train(model=model, adapter="foreign", max_steps=1).result["path"] == "fused"
    continued = PeftModel.from_pretrained(load_saved_class(model), "out")
    assert plain_loss(continued) == pytest.approx(loss(adapter="out"), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {}), ("qwen3_moe", {"quantize": "nf4"}), ("gpt_oss", {"targets": "all-linear,experts,router"})],
    ids=str,
)
@pytest.mark.exhaustive
def test_an_adapter_on_experts_is_pefts_own_and_merges(train, mlkit, loss, tmp_path, family, options):
    model = save_model(tmp_path / "model", family, **FAMILIES[family] | {"intermediate_size": 40})
    train(model=model, **options)
    peft_model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), "out")
    assert plain_loss(peft_model) == pytest.approx(loss(adapter="out", quantize="none"), rel=1e-4)
    mlkit("optimize merge", adapter="out", output="merged")
    assert plain_loss(AutoModelForCausalLM.from_pretrained("merged")) == pytest.approx(loss(adapter="out"), rel=1e-4)
    assert train(model=model, adapter="out", output="further", max_steps=1).result["path"] == "fused"

    base = AutoModelForCausalLM.from_pretrained(model)
    if options.get("quantize") == "nf4":
        round_to_nf4(base)
    expected = plain_replies(base, "further")
    assert session_replies(mlkit, "further") == expected
    assert session_replies(mlkit, "further") == expected  # The second session shares the first one's base model.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("added_tokens", [0, 3])
def test_an_adapters_own_embeddings_are_loaded_and_kept(train, mlkit, loss, tmp_path, added_tokens):
    model = save_model(tmp_path / "model")
    base = AutoModelForCausalLM.from_pretrained(model)
    base.resize_token_embeddings(VOCABULARY + added_tokens, mean_resizing=False)
    for module in (base.get_input_embeddings(), base.get_output_embeddings()):
        torch.nn.init.normal_(module.weight, std=0.5)
    peft_model = foreign_adapter(base, target_modules=["q_proj"])
    peft_model.save_pretrained("foreign", save_embedding_layers=True)
    assert loss(adapter="foreign") == pytest.approx(plain_loss(peft_model), rel=1e-4)

    result = train(model=model, adapter="foreign", eval_data="text.jsonl").result
    assert loss(adapter="out") == pytest.approx(result["eval_loss"], rel=1e-4)
    mlkit("optimize merge", adapter="out", output="merged")
    assert loss(model="merged") == pytest.approx(result["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_chat_tokens_that_were_never_trained_are_named_and_can_be_trained(train, mlkit, data, tmp_path, tied):
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    weights = read_tensors(model / "model.safetensors")
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name][-2:] = weights[name].mean(dim=0)  # The last two tokens are the chat template's.
    save_file(weights, model / "model.safetensors")
    options = {"model": model, "epochs": 25, "lr": 0.03}
    assert "--train-tokens '<|im_end|>'" in train(**options | {"epochs": 1}).result["warnings"][0]

    assert train(output="tokens", train_tokens="<|im_end|>", **options).result["warnings"] == []
    mlkit("optimize merge", adapter="tokens", output="merged")
    for source in ({"adapter": "tokens"}, {"model": "merged"}):
        session = mlkit("session create", **source).result["session_id"]
        assert mlkit("session generate", session, "Say 0", no_worker=True).result["finish_reason"] == "stop"
    assert "no token" in train(output="other", train_tokens="<|nothing|>").error(2)["message"]


def test_a_session_on_an_olora_adapter_leaves_the_base_alone(mlkit, model):
    base = AutoModelForCausalLM.from_pretrained(model)
    foreign_adapter(base, target_modules="all-linear", init_lora_weights="olora").save_pretrained("olora")

    def reply(**source):
        session = mlkit("session create", **source).result["session_id"]
        return mlkit("session generate", session, "Hi", no_worker=True, max_tokens=20).result["text"]

    before = reply(model=model)
    reply(adapter="olora")
    assert reply(model=model) == before


def test_recorded_settings_are_used_or_the_difference_is_stated(train, mlkit, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "no", "Issue": f"Say {n}", "Fix": "ha ha"} for n in range(4)])
    options = {"data": rows, "dtype": "float32"}
    trained = train(quantize="nf4", prompt_column="Issue", response_column="Fix", eval_data=rows, **options).result
    evaluated = mlkit("optimize eval", adapter="out", **options).result
    assert evaluated["quantize"] == "nf4"
    assert evaluated["loss"] == pytest.approx(trained["eval_loss"], rel=1e-5)
    assert "--quantize nf4" in mlkit("optimize eval", adapter="out", quantize="none", **options).result["warnings"][0]

    assert mlkit("optimize merge", adapter="out", output="merged").result["quantize"] == "nf4"
    merged = mlkit("optimize eval", model="merged", prompt_column="Issue", response_column="Fix", **options).result
    assert merged["quantize"] == "none"
    assert merged["loss"] == pytest.approx(trained["eval_loss"], rel=1e-4)
    assert "Using --quantize nf4" in mlkit("session create", adapter="out").err
    assert train(adapter="out", output="further", **options).result["quantize"] == "nf4"


def test_a_merged_model_keeps_the_bases_own_files(train, mlkit, tmp_path):
    model = save_model(tmp_path / "model")
    config = read_json(model / "config.json")
    del config["rope_parameters"], config["dtype"]
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5, "torch_dtype": "bfloat16"}))
    tokenizer = read_json(model / "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (model / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (model / "preprocessor_config.json").write_text("{}")
    (model / "tokenizer.model").write_bytes(b"pieces")
    train(model=model, max_steps=1)
    assert mlkit("optimize merge", adapter="out", output="merged").code == 0
    assert read_json("merged/config.json") == config | {"rope_theta": 5e5, "torch_dtype": "float32"}
    assert read_json("merged/tokenizer_config.json") == tokenizer
    assert Path("merged/tokenizer.model").read_bytes() == b"pieces"
    assert Path("merged/preprocessor_config.json").exists()
    assert AutoTokenizer.from_pretrained("merged").chat_template == AutoTokenizer.from_pretrained("out").chat_template
