"""Checks that inside other people's trainers, an optimized model learns what the plain one does."""

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from lora_ops import optimize_model
from lora_ops.kernels.trials import relative_error
from tests.models import DEVICE, padded_batch, tiny_peft
from tests.tokenizer import VOCABULARY, byte_tokenizer

pytestmark = pytest.mark.slow


def random_example(length):
    batch = padded_batch([length], seed=length)
    return {"input_ids": batch["input_ids"][0].tolist(), "labels": batch["labels"][0].tolist()}


ROWS = [random_example(length) for length in (5, 21, 9, 14, 30, 3, 17, 8, 12, 26)]


def arguments(folder, rows_per_batch):
    """Return training arguments for steps of four examples, in batches of this size."""
    return {
        "output_dir": folder,
        "per_device_train_batch_size": rows_per_batch,
        "gradient_accumulation_steps": 4 // rows_per_batch,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": DEVICE.type == "cpu",
        "disable_tqdm": True,
    }


def outcome(trainer, names):
    """Train, and return how the adapter changed and the logged values of these metrics."""

    def adapter():
        return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])

    before = adapter()
    torch.manual_seed(0)  # Both trainers must draw the same noise and samples.
    trainer.train()
    logged = [entry[name] for entry in trainer.state.log_history for name in names if name in entry]
    return adapter() - before, logged


def assert_same_outcome(ours, plain, names, tolerance=1e-4):
    change, logged = outcome(ours, names)
    plain_change, plain_logged = outcome(plain, names)
    assert ours.model.mlkit_report.path == "fused"
    assert relative_error(change, plain_change) < tolerance
    assert len(logged) >= 4
    assert logged == pytest.approx(plain_logged, rel=tolerance)


@pytest.mark.parametrize("rows_per_batch", [1, 2, 4])
def test_transformers_trainer(tmp_path, rows_per_batch):
    def trainer(model, rows_per_batch):
        settings = TrainingArguments(**arguments(tmp_path, rows_per_batch))
        return Trainer(model, settings, DataCollatorForSeq2Seq(byte_tokenizer()), ROWS, ROWS)

    ours = trainer(optimize_model(tiny_peft(), "recompute"), rows_per_batch)
    assert_same_outcome(ours, trainer(tiny_peft(), 4), ["loss", "eval_loss"])


@pytest.mark.filterwarnings("error:mlkit is using")
@pytest.mark.parametrize(
    ("rows_per_batch", "options"),
    [(1, {}), (2, {"loss_type": "dft"}), (2, {"padding_free": True, "max_length": None}), (4, {"bf16": True})],
    ids=["accumulating", "dft", "padding free", "autocast"],
)
@pytest.mark.exhaustive
def test_trl_sft_trainer(tmp_path, rows_per_batch, options):
    trl = pytest.importorskip("trl")
    rows = pytest.importorskip("datasets").Dataset.from_list(ROWS)

    def trainer(model):
        settings = trl.SFTConfig(**arguments(tmp_path, rows_per_batch) | {"bf16": False} | options)
        return trl.SFTTrainer(model, settings, train_dataset=rows, eval_dataset=rows, processing_class=byte_tokenizer())

    ours = trainer(optimize_model(tiny_peft(), "keep"))
    plain = trainer(tiny_peft())
    if "bf16" in options:
        assert_same_outcome(ours, plain, ["loss", "eval_loss", "entropy"], tolerance=0.05)
    else:
        assert_same_outcome(ours, plain, ["loss", "eval_loss", "entropy", "mean_token_accuracy"])


PAIRS = [
    {"prompt": f"Say {n} twice, please", "chosen": f" {n}{n}" * n, "rejected": " no" * (7 - n)} for n in range(1, 7)
]


def trl_trainers(tmp_path, name, rows, config, **extras):
    """Yield TRL's trainer of this name twice: first for an optimized model, and then for a plain one."""
    trl = pytest.importorskip("trl")
    rows = pytest.importorskip("datasets").Dataset.from_list(rows)
    for model in (optimize_model(tiny_peft(vocab_size=VOCABULARY), "recompute"), tiny_peft(vocab_size=VOCABULARY)):
        options = arguments(tmp_path, 4) | {"bf16": False, "eval_strategy": "no", "max_steps": 2} | config
        settings = getattr(trl, f"{name}Config")(**options)
        yield getattr(trl, f"{name}Trainer")(
            model, args=settings, train_dataset=rows, processing_class=byte_tokenizer(), **extras
        )


@pytest.mark.filterwarnings("error:mlkit is using")
@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_trl_preference_trainers(tmp_path, name):
    names = ["loss", "grad_norm", "entropy", "logits/chosen", "logits/rejected", "logps/chosen"]
    assert_same_outcome(*trl_trainers(tmp_path, name, PAIRS, {}), names, tolerance=1e-3)


@pytest.mark.filterwarnings("error:mlkit is using")
@pytest.mark.parametrize(
    ("name", "config"), [("GRPO", {"beta": 0.1}), ("GRPO", {"entropy_coef": 0.5}), ("RLOO", {})], ids=str
)
@pytest.mark.exhaustive
def test_trl_online_trainers_keep_their_temperature(tmp_path, name, config):
    def reward(completion_ids, **_):
        return [float(ids[0] % 5) for ids in completion_ids]

    config = {"temperature": 0.7, "num_generations": 2, "max_completion_length": 6} | config
    rows = [{"prompt": row["prompt"] * (1 + index % 2)} for index, row in enumerate(PAIRS)]
    trainers = trl_trainers(tmp_path, name, rows, config, reward_funcs=reward)
    assert_same_outcome(*trainers, ["grad_norm", "entropy", "reward"], tolerance=1e-3)


def test_a_call_that_mlkit_does_not_fully_know_goes_to_the_models_own_forward(tmp_path):
    ours, plain = trl_trainers(tmp_path, "DPO", PAIRS, {"use_weighting": True})
    with pytest.warns(UserWarning, match="asks for log_sum_sq_probs"):
        change, _ = outcome(ours, [])
    assert relative_error(change, outcome(plain, [])[0]) < 1e-4


def test_neftune_adds_the_stock_noise(tmp_path):
    def trainer(model):
        settings = TrainingArguments(**arguments(tmp_path, 4), neftune_noise_alpha=5)
        return Trainer(model, settings, DataCollatorForSeq2Seq(byte_tokenizer()), ROWS, ROWS)

    assert_same_outcome(trainer(optimize_model(tiny_peft())), trainer(tiny_peft()), ["loss", "eval_loss"])


def test_a_pickled_model_keeps_its_engine(tmp_path):
    model = optimize_model(tiny_peft())
    batch = padded_batch([9, 5])
    torch.save(model, tmp_path / "model.pt")
    output = torch.load(tmp_path / "model.pt", weights_only=False)(**batch)
    assert output.logits is None
    assert torch.equal(output.loss, model(**batch).loss)
