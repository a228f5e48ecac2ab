"""Tests the training loop as a function, on a model with one weight whose losses are scripted."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from lora_ops.data.examples import REFERENCE_LOG_PROB_SUM, Example, TokenSequence
from lora_ops.engine.policy import PolicyChooser
from lora_ops.model.batching import BatchLimits
from lora_ops.objectives.sft import Sft
from lora_ops.training.batches import PairsWithReference, ShuffledExamples
from lora_ops.training.optimizer import Optimizer, OptimizerConfig
from lora_ops.training.schedule import Schedule, ScheduleConfig
from lora_ops.training.state import TrainingState
from lora_ops.training.trainer import Trainer, TrainerConfig
from lora_ops.training.validation import Validation
from mlkit_core.errors import MlkitError
from mlkit_core.progress import Progress

SEQUENCE = TokenSequence(np.array([1, 2]), np.array([False, True]))
EXAMPLES = [Example(f"line {number}", (SEQUENCE,)) for number in range(6)]


class ScriptedModel:
    """Gives the gradients and the validation losses that it was made with, and records what it was asked."""

    def __init__(self, gradients=(), validation_losses=()):
        self.replica = SimpleNamespace(
            module=torch.nn.Linear(1, 1, bias=False),
            engine=SimpleNamespace(policy=PolicyChooser("keep", None, layers=1)),
            batcher=SimpleNamespace(limits=BatchLimits(8)),
        )
        self.gradients = iter(gradients)
        self.validation_losses = iter(validation_losses)
        self.batches = []
        self.loss_scales = []

    def forward_backward(self, examples, objective, *, loss_scale, seed):
        self.batches.append([example.place for example in examples])
        self.loss_scales.append(loss_scale)
        self.replica.module.weight.grad += loss_scale * next(self.gradients, 1.0)
        return {"loss": 1.0}

    def log_probs(self, examples, on_progress=None):
        loss = next(self.validation_losses)
        return [torch.tensor([-loss]) for example in examples for _ in example.sequences]

    def peak_bytes(self, optimizer_bytes=0):
        return optimizer_bytes


def schedule_of(steps):
    config = ScheduleConfig(batch_size=2, epochs=1, max_steps=steps, lr=0.1, warmup=0, schedule="constant", seed=0)
    return Schedule(len(EXAMPLES), config)


def make_trainer(model, steps, *, validates=False, dtype=torch.float32, source=None, **config):
    state = TrainingState.new("task")
    schedule = schedule_of(steps)
    source = source or ShuffledExamples(EXAMPLES, EXAMPLES[:1] if validates else [], schedule)
    hardware = SimpleNamespace(device=torch.device("cpu"), dtype=dtype)
    saved_steps = []
    checkpoints = SimpleNamespace(
        saved_steps=saved_steps,
        save=lambda: saved_steps.append(state.step),
        keep_as_best=lambda result: setattr(state, "best", result),
    )
    defaults = {"eval_every": None, "patience": None, "checkpoint_every": None, "resume_hint": "Resume it."}
    return Trainer(
        config=TrainerConfig(**defaults | config),
        state=state,
        model=model,
        objective=Sft(),
        source=source,
        schedule=schedule,
        optimizer=Optimizer(model.replica.module, OptimizerConfig(weight_decay=0, max_grad_norm=0), hardware),
        validation=Validation(source, Sft(), SimpleNamespace(names=()), generation=None),
        checkpoints=checkpoints,
        save_adapter=Mock(),
        recorder=Mock(),
        progress=Progress(),
    )


def reported(trainer, name, variant):
    """Return the values that the trainer has reported for a series, by step."""
    reports = (call.args[:2] for call in trainer.recorder.report.call_args_list)
    return {step: values[name, variant] for step, values in reports if (name, variant) in values}


def test_an_epoch_trains_on_every_example_once():
    model = ScriptedModel()
    make_trainer(model, steps=3).train()
    assert sorted(place for batch in model.batches for place in batch) == [example.place for example in EXAMPLES]


def test_the_metrics_of_a_batch_source_are_reported_with_its_step():
    source = SimpleNamespace(has_validation=False, batch=lambda step, model: (EXAMPLES[:1], {"reward": step / 2}))
    trainer = make_trainer(ScriptedModel(), steps=2, source=source)
    trainer.train()
    assert reported(trainer, "reward", "train") == {1: 0.0, 2: 0.5}


def test_validation_is_before_the_first_step_at_its_interval_and_after_the_last_step():
    model = ScriptedModel(validation_losses=[0.5, 3.0, 1.0, 2.0])
    trainer = make_trainer(model, steps=5, validates=True, eval_every=2)
    trainer.train()
    assert reported(trainer, "loss", "val") == {0: 0.5, 2: 3.0, 4: 1.0, 5: 2.0}
    assert trainer.state.best.step == 4


def test_patience_counts_the_validations_since_the_best():
    model = ScriptedModel(validation_losses=[5.0, 3.0, 4.0, 2.0, 2.0, 2.5, 1.0])
    trainer = make_trainer(model, steps=9, validates=True, eval_every=1, patience=2)
    trainer.train()
    assert trainer.state.best.step == 3
    assert trainer.state.step == 5


def test_checkpoints_are_saved_at_the_start_and_at_their_interval_but_not_at_the_end():
    trainer = make_trainer(ScriptedModel(), steps=6, checkpoint_every=2)
    trainer.train()
    assert trainer.checkpoints.saved_steps == [0, 2, 4]


def test_a_float16_overflow_takes_the_same_step_again_with_a_lower_scale():
    model = ScriptedModel(gradients=[math.inf, 0.5])
    trainer = make_trainer(model, steps=1, dtype=torch.float16)
    trainer.train()
    assert model.batches[0] == model.batches[1]
    assert model.loss_scales[1] == model.loss_scales[0] / 2
    assert reported(trainer, "grad_norm", "train") == {1: 0.5}


def test_a_diverged_run_keeps_its_last_good_checkpoint():
    trainer = make_trainer(ScriptedModel(gradients=[1.0, math.nan]), steps=3, checkpoint_every=1)
    with pytest.raises(MlkitError, match="The gradient is not finite at step 2"):
        trainer.train()
    assert trainer.checkpoints.saved_steps == [0, 1]


def test_pairs_keep_the_reference_from_before_training_after_a_resume():
    pairs = [Example(example.place, (SEQUENCE, SEQUENCE), rejected_sequences=1) for example in EXAMPLES]
    first = PairsWithReference(pairs, pairs[:1], schedule_of(steps=2))
    first.prepare(ScriptedModel(validation_losses=[3.0]), Progress())
    (reference,) = first.state_dict().values()
    assert len(reference) == 2 * (4 + 1)  # Two steps use four of the six pairs, and one is for validation.

    resumed = PairsWithReference(pairs, pairs[:1], schedule_of(steps=2))
    resumed.load_state_dict(first.state_dict())
    trained_model = ScriptedModel(validation_losses=[0.5])
    resumed.prepare(trained_model, Progress())
    batch, _ = resumed.batch(1, trained_model)
    for pair in (*batch, *resumed.validation_examples):
        assert [sequence.loss_inputs[REFERENCE_LOG_PROB_SUM].item() for sequence in pair.sequences] == [-3.0, -3.0]
