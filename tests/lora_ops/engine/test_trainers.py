"""Inside other people's trainers, an optimized model learns what the plain one does."""

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from lora_ops import optimize_model
from lora_ops.kernels.trials import relative_error
from tests.models import DEVICE, padded_batch, tiny_peft
from tests.tokenizer import byte_tokenizer

ROWS = [
    {name: padded_batch([length], seed=length)[name][0].tolist() for name in ("input_ids", "labels")}
    for length in (5, 21, 9, 14, 30, 3, 17, 8, 12, 26)
]


def arguments(folder, rows_per_batch):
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
    def adapter():
        return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])

    before = adapter()
    trainer.train()
    logged = [entry[name] for entry in trainer.state.log_history for name in names if name in entry]
    return adapter() - before, logged


def assert_same_outcome(ours, plain, names, tolerance=1e-4):
    (change, logged), (plain_change, plain_logged) = outcome(ours, names), outcome(plain, names)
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
def test_trl_sft_trainer(tmp_path, rows_per_batch, options):
    trl = pytest.importorskip("trl")
    rows = pytest.importorskip("datasets").Dataset.from_list(ROWS)

    def trainer(model):
        settings = trl.SFTConfig(**arguments(tmp_path, rows_per_batch) | {"bf16": False} | options)
        return trl.SFTTrainer(model, settings, train_dataset=rows, eval_dataset=rows, processing_class=byte_tokenizer())

    ours, plain = (trainer(model) for model in (optimize_model(tiny_peft(), "keep"), tiny_peft()))
    if "bf16" in options:
        assert_same_outcome(ours, plain, ["loss", "eval_loss", "entropy"], tolerance=0.05)
    else:
        assert_same_outcome(ours, plain, ["loss", "eval_loss", "entropy", "mean_token_accuracy"])
