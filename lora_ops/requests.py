"""The arguments of the `optimize` operations."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, model_validator

from lora_ops.choices import Backend, DType, MemoryPolicy
from mlkit_core.operation import Flag, Request, Text

ALL_LINEAR = "all-linear"


def _split_commas(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    return [name.strip() for item in items for name in item.split(",") if name.strip()]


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


Names = Annotated[list[str], BeforeValidator(_split_commas)]
Count = Annotated[int, Field(ge=1, le=2**31)]
Switch = Annotated[bool, Flag(negatable=True)]


class ModelOptions(Request):
    model: Annotated[Text | None, Flag("ID|DIR")] = None
    """The base model: a Hugging Face Hub id or a folder. With an adapter, the one it was trained on by default."""
    adapter: Annotated[Text | None, Flag("DIR|ID")] = None
    """An existing adapter: its folder, or the id of the task that trained it."""


class RemoteCodeOption(Request):
    trust_remote_code: bool = False
    """Run the Python code that comes with the model. Never read from a settings file."""


class DataOptions(ModelOptions):
    data: Annotated[Text | None, Flag("FILE")] = None
    """A JSONL, JSON, CSV, TSV or Parquet file, - for standard input, or a Hub data set: OWNER/NAME[:SUBSET][@SPLIT]."""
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


class HardwareOptions(Request):
    device: Annotated[str, AfterValidator(_known_device), Flag("auto|cpu|cuda[:N]")] = "auto"
    """Where to compute. auto takes a GPU if there is one."""
    dtype: DType = "auto"
    """The type of the frozen weights and the products. auto takes the fastest that the hardware has natively."""
    backend: Backend = "auto"
    """The kernels. auto takes Triton on a GPU; triton on a CPU runs in its interpreter."""


class TrainSettings(HardwareOptions, DataOptions):
    """All that defines a run. Saved beside the adapter, and read by --config."""

    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """The rank of the adapter's matrices."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """The update is scaled by alpha/rank. By default twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The probability of dropping each of the adapter's inputs."""
    targets: Annotated[Names, Field(min_length=1), Flag("NAMES")] = [ALL_LINEAR]
    """The modules to adapt, such as q_proj,v_proj."""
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
    batch_size: Count = 8
    """Rows per optimizer step. mlkit splits them into micro-batches itself."""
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

    memory: MemoryPolicy = "auto"
    """keep is the fastest, recompute the smallest; auto keeps as many layers as fit."""
    memory_limit: Annotated[Annotated[ByteSize, Field(gt=0)] | None, Flag("SIZE")] = None
    """The most tensor memory to use, weights included, such as 24GiB. By default what is free."""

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


class TrainRequest(RemoteCodeOption, TrainSettings):
    output: Annotated[Text | None, Flag("DIR")] = None
    """The folder for the adapter and its checkpoint. By default adapters/TASK_ID."""
    config: Annotated[Text | None, Flag("FILE")] = None
    """A TOML or YAML file of these settings. Flags take precedence."""
    overwrite: bool = False
    """Train into a folder that is not empty. An adapter in it is replaced only once the new one is finished."""
    resume: bool = False
    """Continue the unfinished run in the output folder, with its settings."""
    detach: bool = False
    """Return the task id at once, and train in the background."""


class InspectRequest(RemoteCodeOption, DataOptions):
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """How many rows to show."""


class EvalRequest(RemoteCodeOption, HardwareOptions, DataOptions):
    pass


class MergeRequest(RemoteCodeOption, ModelOptions):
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
