"""Streamed weights give the resident model's gradients, with more layers than buffers and whenever they are read."""

import threading
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_ops.architectures.lora import LoraSpec
from lora_ops.data.examples import Example, TokenSequence
from lora_ops.engine.layer import Layer
from lora_ops.engine.weights import prefetch, transfer
from lora_ops.loading.assembly import Recipe, load_for_training
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import find_pretrained
from lora_ops.loading.streaming import StreamingPlan
from lora_ops.memory import tiling
from lora_ops.model.batching import BatchLimits
from lora_ops.model.local import LocalModel
from lora_ops.model.replica import Replica
from lora_ops.objectives.sft import Sft
from lora_ops.rank_info import RankInfo
from mlkit_core.progress import Progress
from tests.models import DEVICE, FAMILIES, MULTIMODAL, assert_same_step, gradients, tiny_model

pytestmark = pytest.mark.filterwarnings("error:mlkit is using")

LAYERS = 6
EVERY_LAYER = StreamingPlan(tuple(range(LAYERS)), vocabulary=True)
MICRO_BATCH_TOKENS = 24


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """The head has three tiles, and a wave's tokens fill several of its chunks."""
    for name in ("CPU_TILING", "GPU_TILING"):
        monkeypatch.setattr(tiling, name, replace(getattr(tiling, name), head_tokens=16, head_vocabulary=40))


def save_deep_model(folder, family, **overrides):
    """The family's tiny model, with its pattern of layers repeated, in several files."""
    settings = FAMILIES[MULTIMODAL.get(family, family)] | {"num_hidden_layers": LAYERS} | overrides
    for key in settings.keys() & {"layer_types", "no_rope_layers"}:
        settings[key] = settings[key][:2] * (LAYERS // 2)
    tiny_model(family, **settings).save_pretrained(folder, max_shard_size="40KB")
    return folder


def load(folder, streaming, memory="recompute", dropout=0.0, **hardware):
    pretrained = find_pretrained(str(folder))
    parameters = {linear.path for _, linear in pretrained.spec.named_linears() if linear.is_parameter}
    lora = LoraSpec(rank=4, targets=["all-linear", *parameters], dropout=dropout)
    recipe = Recipe(
        pretrained=pretrained,
        hardware=choose_hardware(HardwareConfig(**{"dtype": "float32"} | hardware), pretrained.spec, lora),
        lora=lora,
        memory=memory,
        streaming=streaming,
    )
    loaded = load_for_training(recipe, RankInfo(), Progress())
    torch.manual_seed(1)
    for name, parameter in loaded.module.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return loaded


def random_rows():
    """They make five micro-batches."""
    generator = np.random.default_rng(0)
    sequences = [TokenSequence(generator.integers(3, 97, n), np.arange(n) > 2) for n in (23, 9, 17, 5, 20, 12)]
    return [Example(str(number), (sequence,)) for number, sequence in enumerate(sequences)]


def take_step(loaded, wave_tokens=0):
    model = LocalModel(Replica(loaded, BatchLimits(MICRO_BATCH_TOKENS, wave_tokens)), print)
    loaded.module.zero_grad()
    metrics = model.forward_backward(random_rows(), Sft())
    return torch.tensor(metrics["loss"]), gradients(loaded.module)


def read_slowly(monkeypatch):
    """The buffer holds garbage for a while, so computing with it before the read has ended would show."""
    kind = transfer.CpuTransfer if DEVICE.type == "cpu" else transfer.GpuTransfer
    fill = kind.fill

    def slow_fill(self, targets, sources, after):
        assert threading.current_thread() is not threading.main_thread()
        for target in targets if DEVICE.type == "cpu" else ():
            target.view(-1).view(torch.uint8).fill_(255)
        time.sleep(0.004)
        return fill(self, targets, sources, after)

    monkeypatch.setattr(kind, "fill", slow_fill)


def read_early(monkeypatch):
    """The next read has ended before a layer starts, so refilling a buffer that is still in use would show."""
    start_reading = prefetch.Prefetcher.prefetch

    def finish_reading(self, unit):
        start_reading(self, unit)
        self._reader.submit(lambda: None).result()

    monkeypatch.setattr(prefetch.Prefetcher, "prefetch", finish_reading)


def exhaustive_except(quick, families):
    return [each if each in quick else pytest.param(each, marks=pytest.mark.exhaustive) for each in families]


@pytest.mark.parametrize("family", exhaustive_except(("llama", "qwen3_moe", "gemma3"), [*FAMILIES, *MULTIMODAL]))
@pytest.mark.slow
def test_every_family_with_a_slow_reader_and_an_early_one(family, tmp_path, monkeypatch):
    folder = save_deep_model(tmp_path, family)
    resident = load(folder, None)
    expected = take_step(resident)
    streamed = load(folder, EVERY_LAYER)
    assert streamed.fingerprints == resident.fingerprints
    for set_pace in (read_slowly, read_early):
        with monkeypatch.context() as patch:
            set_pace(patch)
            assert_same_step(take_step(streamed, wave_tokens=1000), expected, tolerance=2e-5)


@pytest.mark.parametrize(
    "family",
    exhaustive_except(
        ("qwen2", "gpt_oss"), ["qwen2", "gemma4", "gemma4_text with experts", "gpt_oss", "qwen3_5_moe_text"]
    ),
)
@pytest.mark.slow
def test_in_nf4(family, tmp_path):
    folder = save_deep_model(tmp_path, family)
    resident = load(folder, None, quantize="nf4")
    streamed = load(folder, StreamingPlan((0, 1, 3, 4), vocabulary=True), quantize="nf4")
    assert streamed.fingerprints[0] == resident.fingerprints[0]
    assert_same_step(take_step(streamed, wave_tokens=1000), take_step(resident), tolerance=2e-5)


@pytest.mark.parametrize("memory", ["keep", "offload"])
@pytest.mark.parametrize(
    ("plan", "wave_tokens"),
    [(EVERY_LAYER, 50), (StreamingPlan((1, 2, 4), vocabulary=False), 1000), (StreamingPlan((0,), True), 1000)],
    ids=["two waves", "half the layers", "one layer"],
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_policy_and_plan_even_with_dropout(tmp_path, memory, plan, wave_tokens):
    folder = save_deep_model(tmp_path, "lfm2")
    expected = take_step(load(folder, None, dropout=0.2))
    streamed = load(folder, plan, memory, dropout=0.2)
    for _ in range(2):  # The second step begins with what the first has left in the buffers.
        assert_same_step(take_step(streamed, wave_tokens), expected, tolerance=2e-5)


@pytest.mark.parametrize("weight_dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.slow
def test_weights_are_converted_as_they_are_read(tmp_path, weight_dtype):
    tiny_model("qwen3_moe", **FAMILIES["qwen3_moe"] | {"num_hidden_layers": LAYERS}).bfloat16().save_pretrained(
        tmp_path
    )
    resident, streamed = (load(tmp_path, plan, weight_dtype=weight_dtype) for plan in (None, EVERY_LAYER))
    assert streamed.fingerprints == resident.fingerprints
    assert_same_step(take_step(streamed, wave_tokens=1000), take_step(resident), tolerance=2e-5)


@pytest.mark.slow
def test_a_step_reads_each_layer_at_most_twice_and_before_the_layer_ahead_of_it_computes(tmp_path, monkeypatch):
    streamed = load(save_deep_model(tmp_path, "llama"), EVERY_LAYER)
    take_step(streamed, wave_tokens=1000)
    events = []
    views_for = prefetch._views_for
    forward = Layer.forward
    backward = Layer.backward

    def start_read(unit, memory):
        name = unit[0].extents[0].name
        events.append(("read", int(name.split(".")[2]) if "layers" in name else "head"))
        return views_for(unit, memory)

    monkeypatch.setattr(prefetch, "_views_for", start_read)
    monkeypatch.setattr(Layer, "forward", lambda *args: events.append(("forward", args[0].index)) or forward(*args))
    monkeypatch.setattr(
        Layer, "backward", lambda *args, **named: events.append(("backward", args[0].index)) or backward(*args, **named)
    )
    take_step(streamed, wave_tokens=1000)

    passes = [event for event in events if event[0] != "read"]
    forwards = [("forward", index) for index in range(LAYERS) for _ in range(5)]
    assert passes == forwards + [("backward", index) for _, index in reversed(forwards)]
    # The first two layers are still in the buffers from the step before.
    assert Counter(what for kind, what in events if kind == "read") == {0: 1, 1: 1, 2: 2, 3: 2, 4: 2, 5: 2, "head": 3}
    for index in range(2, LAYERS):
        assert events[events.index(("forward", index - 1)) - 1] == ("read", index)
    for index in range(LAYERS - 1):
        assert events[events.index(("backward", index + 1)) - 1] == ("read", index)


def test_between_its_passes_a_streamed_matrix_has_no_values(tmp_path):
    streamed = load(save_deep_model(tmp_path, "llama"), EVERY_LAYER)
    take_step(streamed, wave_tokens=1000)
    frozen = [each for each in streamed.module.parameters() if not each.requires_grad and each.ndim > 1]
    assert len(frozen) == 7 * LAYERS + 2
    assert all(each.untyped_storage().nbytes() == 4 and each.isnan().all() for each in frozen)
