"""Compares runs on two gloo processes with runs on one."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

from lora_ops.engine.frozen import is_sharded
from lora_ops.engine.layer import Layer
from lora_ops.engine.weights.sharded import ShardedWeights
from lora_ops.kernels.trials import relative_error
from lora_ops.loading import sharding
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import find_pretrained
from lora_ops.loading.weights import load_base
from lora_ops.rank_info import RankInfo
from lora_ops.training.distributed.group import joined, store_on_this_machine
from lora_ops.training.optimizer import Optimizer
from lora_ops.training.trainer import Trainer
from mlkit_core import MlkitError
from mlkit_core.store.runs import all_runs
from tests.models import FAMILIES
from tests.workspace import save_model, write_jsonl

pytestmark = pytest.mark.slow

# Ten rows of uneven length, three a step: the ranks get unequal parts, and the last step leaves rank 1 nothing.
OPTIONS = {"batch_size": 3, "epochs": 2, "lr": 1e-3, "device": "cpu"}


def assert_same_adapter(first, second):
    first, second = (load_file(f"{folder}/adapter_model.safetensors") for folder in (first, second))
    # Adam magnifies the rounding of a gradient near zero, to 3e-5 here. Weighting the ranks equally gives over 4e-3.
    torch.testing.assert_close(first, second, rtol=0, atol=2e-4)
    assert all(each.abs().max() > 1e-3 for each in first.values())


def record_gradients(monkeypatch):
    """Return a list that gets each step's gradient before clipping and AdamW, both of which would hide its scale."""
    gradients = []
    step = Optimizer.step

    def record_and_step(optimizer, learning_rate):
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in optimizer.parameters.values()]))
        return step(optimizer, learning_rate)

    monkeypatch.setattr(Optimizer, "step", record_and_step)
    return gradients


def before_step(monkeypatch, step, action):
    take_step = Trainer._step

    def act_and_take_step(trainer):
        if trainer.state.step == step:
            action(trainer)
        return take_step(trainer)

    monkeypatch.setattr(Trainer, "_step", act_and_take_step)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"shard": True, "memory": "offload"}),
        pytest.param("llama", {}, marks=pytest.mark.exhaustive),
        pytest.param("qwen2", {"shard": True, "quantize": "nf4"}, marks=pytest.mark.exhaustive),
        pytest.param("cohere", {"shard": True}, marks=pytest.mark.exhaustive),
        ("gemma4_text with experts", {"shard": True, "quantize": "nf4", "targets": "all-linear,experts"}),
        pytest.param("qwen3_5", {"shard": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_two_ranks_give_the_gradients_and_the_adapter_of_one(train, data, tmp_path, monkeypatch, architecture, options):
    sizes = FAMILIES.get(architecture, {}) | {"hidden_size": 64, "intermediate_size": 128}
    model = save_model(tmp_path / "model", architecture, **sizes)
    options = OPTIONS | options | {"model": model, "eval_data": data}
    gradients = record_gradients(monkeypatch)
    one = train(output="one", **options).result
    two = train(output="two", nproc=2, **options).result
    steps = one["steps"]
    errors = [
        relative_error(found, expected) for expected, found in zip(gradients[:steps], gradients[steps:], strict=True)
    ]
    # The first step has the same weights. Later ones also have the rounding that AdamW has magnified.
    assert errors[0] < 1e-5
    assert max(errors) < 1e-2
    assert_same_adapter("one", "two")
    assert two["ranks"] == 2
    assert two["tokens"] == one["tokens"]
    assert two["path"] == one["path"]
    assert two["eval_loss"] == pytest.approx(one["eval_loss"], rel=1e-5)


@pytest.mark.exhaustive
def test_a_sharded_layer_is_gathered_once_a_pass_and_before_the_layer_ahead_of_it_computes(
    train, tmp_path, monkeypatch
):
    model = save_model(tmp_path / "model", num_hidden_layers=3, max_position_embeddings=1024)
    # Each row fills a micro-batch. Rank 0 gets two of them, and rank 1 one.
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"{n} is a number. " * 40} for n in range(3)])
    options = OPTIONS | {"model": model, "data": data}
    train(output="one", **options)
    events = []
    start_gather = ShardedWeights._start_gather
    one_pass = Layer.one_pass

    def note_gather(weights, index):
        events.extend([f"gather {index}"] * (index in weights._layers and index not in weights._gathers))
        start_gather(weights, index)

    @contextmanager
    def note_pass(layer, *arguments, **named):
        with one_pass(layer, *arguments, **named):
            events.append(layer.index)
            yield

    monkeypatch.setattr(ShardedWeights, "_start_gather", note_gather)
    monkeypatch.setattr(Layer, "one_pass", note_pass)
    before_step(monkeypatch, 1, lambda trainer: events.clear())
    train(output="two", nproc=2, shard=True, **options)
    assert events == ["gather 0", "gather 1", 0, 0, "gather 2", 1, 1, 2, 2, "gather 1", 2, 2, "gather 0", 1, 1, 0, 0]
    assert_same_adapter("one", "two")


@pytest.mark.parametrize("as_16_bit_floats", [False, True])
def test_nf4_bytes_survive_a_gather_that_copies_through_float32(tmp_path, monkeypatch, as_16_bit_floats):
    """A GPU's copy does that to 16-bit floats, which rewrites the bytes of every NaN among them."""
    pretrained = find_pretrained(str(save_model(tmp_path / "model", hidden_size=64, intermediate_size=128)))
    config = HardwareConfig(device="cpu", dtype="bfloat16", quantize="nf4")
    hardware = choose_hardware(config, pretrained.spec, None)
    model = get_peft_model(load_base(pretrained, hardware), LoraConfig(target_modules=["q_proj"]))

    def shard_through_float32(layer, ignored_params, **options):
        for weight in set(layer.parameters()) - ignored_params:
            weight.data = weight.data.float().to(weight.dtype)
        fully_shard(layer, ignored_params=ignored_params, **options)

    def as_bfloat16(packed):
        return torch.nn.Parameter(packed.data.flatten().view(torch.bfloat16)[:, None], requires_grad=False)

    monkeypatch.setattr(sharding, "fully_shard", shard_through_float32)
    if as_16_bit_floats:
        monkeypatch.setattr(sharding, "_as_float32", as_bfloat16)
    refusal = pytest.raises(MlkitError, match="gathering changed the first layer")
    with (
        joined(RankInfo(), store_on_this_machine(str(tmp_path / "store"))),
        refusal if as_16_bit_floats else nullcontext(),
    ):
        sharding.shard_layers(model, hardware, shards=1)
    assert is_sharded(model.get_base_model().model.layers[0])


@pytest.mark.exhaustive
def test_a_dead_rank_ends_the_run_which_then_resumes(train, monkeypatch):
    def kill_rank_1(trainer):
        (follower,) = [
            each for each in psutil.Process().children() if "lora_ops.training.distributed.follower" in each.cmdline()
        ]
        follower.kill()

    train(output="one", **OPTIONS)
    with monkeypatch.context() as patch:
        before_step(patch, 5, kill_rank_1)
        error = train(nproc=2, **OPTIONS).error(5)
    assert error["code"] == "rank_died"
    assert error["message"] == f"Rank 1 was killed by signal {signal.SIGKILL:d}."
    assert all_runs()[-1].status == "failed"
    assert all_runs()[-1].step == 5

    assert train(resume=True, **OPTIONS).result["ranks"] == 2
    assert_same_adapter("one", "out")


@pytest.mark.exhaustive
def test_under_torchrun_only_rank_0_writes(train, model, data):
    train(output="one", **OPTIONS)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (OPTIONS | {"model": model, "data": data}).items()]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launch, *meeting, "-m", "mlkit_cli", "optimize", "train", *flags, "--dtype=float32", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert_same_adapter("one", result["adapter"])
    assert len(all_runs()) == 2
    assert len(list(Path("adapters").iterdir())) == 1
