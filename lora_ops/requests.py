"""The arguments of the `optimize` operations."""

import codecs
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, ByteSize, Field, model_validator

from lora_ops.cards import card_name
from lora_ops.choices import Backend, DType, MemoryPolicy, Quantization
from lora_ops.presets import PresetName
from mlkit_core.operation import CommaSeparated, Flag, Repeatable, Request, Text

ALL_LINEAR = "all-linear"
DEFAULT_MAX_LENGTH = 2048


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("It is not a text encoding, such as cp1250") from None
    return codecs.lookup(name).name


def _known_device(name: str) -> str:
    if name not in ("auto", "cpu", "cuda") and not (name.startswith("cuda:") and name[5:].isdecimal()):
        raise ValueError("Choose auto, cpu, cuda or cuda:N")
    return name


Names = Annotated[list[str], CommaSeparated]
Count = Annotated[int, Field(ge=1, le=2**31)]
Switch = Annotated[bool, Flag(negatable=True)]
Device = Annotated[str, AfterValidator(_known_device), Flag("auto|cpu|cuda[:N]")]
Rank = Annotated[int, Field(ge=1, le=4096)]
Size = Annotated[Annotated[ByteSize, Field(gt=0)] | None, Flag("SIZE")]


class ModelOptions(Request):
    model: Annotated[Text | None, Flag("ID|DIR")] = None
    """The base model: a Hub id, a folder or a registered name. By default the one the adapter was trained on."""
    adapter: Annotated[Text | None, Flag("DIR|ID")] = None
    """An existing adapter: its folder, or the id of the task that trained it."""


class RemoteCodeOption(Request):
    trust_remote_code: Annotated[bool, Flag(for_tools=False)] = False
    """Run the Python code that comes with the model. Never read from a settings file."""


class DataOptions(ModelOptions):
    data: Annotated[Text | None, Flag("FILE")] = None
    """A JSONL, JSON, CSV, TSV or Parquet file, or a Hub data set: OWNER/NAME[:SUBSET][@SPLIT]. A command takes - for
    standard input."""
    prompt_column: Annotated[Text | None, Flag("NAME")] = None
    """The column that holds the user's turn, where its name is not a usual one."""
    response_column: Annotated[Text | None, Flag("NAME")] = None
    """The column that holds the reply to learn, where its name is not a usual one."""
    encoding: Annotated[Annotated[str, AfterValidator(_known_encoding)] | None, Flag("NAME")] = None
    """The file's text encoding, such as cp1251. Detected by default."""
    skip_invalid: Switch = False
    """Skip and count broken rows instead of stopping at the first."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Cut rows to this many tokens. By default 2048, or the model's limit if that is lower."""


class DeviceOptions(Request):
    device: Device = "auto"
    """Where to compute. auto takes a GPU if there is one."""
    dtype: DType = "auto"
    """The type of the products. auto takes the fastest that the hardware has natively."""
    weight_dtype: DType = "auto"
    """The type that frozen weights are held in. auto follows dtype, but where dtype auto takes float32, a 16-bit
    checkpoint stays as it is."""
    quantize: Quantization = "none"
    """nf4 holds the layers' frozen weights in 4 bits (QLoRA). A checkpoint that already is needs no flag."""


class HardwareOptions(DeviceOptions):
    backend: Backend = "auto"
    """The kernels. auto takes Triton on a GPU; triton on a CPU runs in its interpreter."""


class StepOptions(Request):
    """What decides a step's memory, for `plan` and `train` alike."""

    targets: Annotated[Names, Field(min_length=1), Flag("NAMES")] = [ALL_LINEAR]
    """The modules to adapt, such as q_proj,v_proj."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The probability of dropping each of the adapter's inputs."""
    batch_size: Count = 8
    """Rows per optimizer step, over all devices. mlkit splits them into micro-batches itself."""
    memory: MemoryPolicy = "auto"
    """keep is the fastest, recompute is far smaller, and offload the smallest; auto takes the fastest that fits."""
    nproc: Annotated[int, Field(ge=1, le=1024)] = 1
    """The processes that share each step's rows, one for each device."""
    shard: Switch = False
    """Spread the layers' frozen weights over those processes, with FSDP2."""


class PlanRequest(StepOptions, DeviceOptions):
    model: Annotated[Text | None, Flag("PRESET|ID|DIR")] = None
    """A Hub id, a folder, or a preset such as LLAMA_3_70B_INSTRUCT or QWEN_2_5_CODER_32B. Only its config is read."""
    base_model_architecture: Annotated[PresetName | None, Flag(for_commands=False)] = None
    """A preset, in place of model. Presets work offline."""
    lora_rank: Annotated[Rank, Flag(name="--rank")] = 16
    """The rank of the adapter's matrices."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """The tokens in each row. By default 2048, or the model's limit if that is lower."""
    gpu: Annotated[Annotated[str, AfterValidator(card_name)] | None, Flag("NAME")] = None
    """Plan for this card, such as H100, A100-80GB, L40S, RTX4090 or T4. By default for this machine."""
    memory_limit: Size = None
    """Each device's memory, such as 24GiB, the runtime's overhead included. By default the card's, or what is free."""
    measure: bool = False
    """Also run real steps of mlkit and of the baseline on this machine. Can take minutes."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.model) == bool(self.base_model_architecture):
            raise ValueError(f"Give one model: a Hub id, a folder, or one of {', '.join(get_args(PresetName))}")
        if self.gpu and self.device == "cpu":
            raise ValueError("--gpu and --device cpu exclude each other")
        return self


class TrainSettings(HardwareOptions, StepOptions, DataOptions):
    """All that defines a run. Saved beside the adapter, and read by --config."""

    rank: Rank = 16
    """The rank of the adapter's matrices."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """The update is scaled by alpha/rank. By default twice the rank."""
    rslora: Switch = False
    """Scale by alpha/sqrt(rank) instead (rank-stabilised LoRA)."""
    dora: Switch = False
    """Also learn each weight's magnitude (DoRA). Runs on the slower general path."""

    lr: Annotated[float, Field(gt=0, le=1e6)] = 2e-4
    """AdamW's peak learning rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate decays after the warm-up."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The share of the steps over which the learning rate rises."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    """Passes over the data."""
    max_steps: Count | None = None
    """Take exactly this many optimizer steps, whatever the epochs."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the adapter's first values, the order of the rows, dropout and the held-out rows."""

    eval_data: Annotated[Text | None, Flag("FILE")] = None
    """Held-out data. The adapter with the lowest loss on it is the one saved."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of the training data instead."""
    eval_every: Count | None = None
    """Steps between evaluations. By default one epoch. The last step is always evaluated."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default one is written every five minutes."""

    memory_limit: Size = None
    """The most tensor memory to use on each device, weights included, such as 24GiB. By default what is free."""

    name: Text | None = None
    """The run's name. By default the output folder's."""
    project: Text = "mlkit"
    """The project that the run is filed under."""
    tag: Names = Field(default_factory=list)
    """A tag for the run; may be repeated."""
    track: Switch = True
    """Mirror the run to ClearML, if that is configured."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.eval_data and self.eval_fraction:
            raise ValueError("--eval-data and --eval-fraction exclude each other")
        if self.eval_data == self.data == "-":
            raise ValueError("Only one of --data and --eval-data can read standard input")
        return self


class TrainRequest(Repeatable, RemoteCodeOption, TrainSettings):
    output: Annotated[Text | None, Flag("DIR")] = None
    """The folder for the adapter and its checkpoint. By default adapters/TASK_ID."""
    config: Annotated[Text | None, Flag("FILE", for_tools=False)] = None
    """A TOML or YAML file of these settings. Flags take precedence."""
    plan: Annotated[Text | None, Flag("ID")] = None
    """Take the settings of a plan, by its optimization_run_id. Any that are given here take precedence."""
    overwrite: bool = False
    """Train into a folder that is not empty. An adapter in it is replaced only once the new one is finished."""
    resume: bool = False
    """Continue the unfinished run in the output folder, with its settings."""
    detach: Annotated[bool, Flag(for_tools=False)] = False
    """Return the task id at once, and train in the background."""
    queue: Annotated[Annotated[int, Field(ge=1, le=64)] | None, Flag(for_tools=False)] = None
    """Wait in line while this many other runs that were started with --queue, or by a tool, are training."""


class InspectRequest(RemoteCodeOption, DataOptions):
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """How many rows to show."""


class EvalRequest(RemoteCodeOption, HardwareOptions, DataOptions):
    pass


class MergeRequest(Repeatable, RemoteCodeOption, ModelOptions):
    adapter: Annotated[Text, Flag("DIR|ID")]
    """The adapter to merge: its folder, or the id of the task that trained it."""
    output: Annotated[Text, Flag("DIR")]
    """The folder for the merged model."""
    dtype: DType = "auto"
    """The type of the saved weights. auto is float32, because 16 bits round away much of a small update."""
    overwrite: bool = False
    """Write into a folder that is not empty."""


class CancelRequest(Request):
    task_id: Text
    """The run to stop."""
    timeout: Annotated[float, Field(ge=0), Flag("SECONDS")] = 120.0
    """How long to wait for the run to finish its step and save."""
