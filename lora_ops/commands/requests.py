"""The arguments of the `optimize` operations. Those of `train` are in `launch/settings.py`."""

from typing import Annotated, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from lora_ops.architectures.presets import PresetName
from lora_ops.choices import DType, Quantization
from lora_ops.launch.settings import (
    Beta,
    DataOptions,
    DeviceOptions,
    HardwareOptions,
    ModelOptions,
    ObjectiveOption,
    Rank,
    RemoteCodeOption,
    Seed,
    Size,
    StepOptions,
)
from lora_ops.memory.gpus import gpu_name
from mlkit_core.operation import Flag, Repeatable, Request, Text


class PlanRequest(ObjectiveOption, StepOptions, DeviceOptions):
    model: Annotated[Text | None, Flag("PRESET|ID|DIR")] = None
    """A Hub id, a folder, or a preset such as LLAMA_3_70B_INSTRUCT or QWEN_2_5_CODER_32B. Only its config is read."""
    base_model_architecture: Annotated[PresetName | None, Flag(for_commands=False)] = None
    """A preset, in place of model. Presets work offline."""
    lora_rank: Annotated[Rank, Flag(name="--rank")] = 16
    """The LoRA rank, r."""
    dora: bool = False
    """Plan for DoRA, which runs on the general path."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """The sequence length in tokens. By default 2048, or the model's limit if that is lower."""
    gpu: Annotated[Annotated[str, AfterValidator(gpu_name)] | None, Flag("NAME")] = None
    """Plan for this GPU, such as H100, A100-80GB, L40S, RTX4090 or T4. By default for this machine."""
    memory_limit: Size = None
    """Each device's memory, such as 24GiB, the runtime's overhead included. By default the GPU's, or what is free."""
    measure: bool = False
    """Also run real steps of mlkit and of the baseline on this machine. Can take minutes."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.model) == bool(self.base_model_architecture):
            raise ValueError(f"Give one model: a Hub id, a folder, or one of {', '.join(get_args(PresetName))}")
        if self.gpu and self.device == "cpu":
            raise ValueError("--gpu and --device cpu exclude each other")
        return self


class SampledDataOptions(DataOptions):
    seed: Seed = 0
    """The random seed for max_rows."""


class InspectRequest(RemoteCodeOption, SampledDataOptions):
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """How many rows to show."""


class EvalRequest(RemoteCodeOption, HardwareOptions, SampledDataOptions):
    beta: Beta = None
    """For preference pairs: the scale of the rewards. By default the adapter's, or 0.1."""


class MergeRequest(Repeatable, RemoteCodeOption, ModelOptions):
    adapter: Annotated[Text, Flag("DIR|ID")]
    """The adapter to merge: its folder, or the id of the task that trained it."""
    output: Annotated[Text, Flag("DIR")]
    """The folder for the merged model."""
    dtype: DType = "auto"
    """The dtype of the saved weights. auto is float32, because 16 bits round away much of a small update."""
    overwrite: bool = False
    """Write into a folder that is not empty."""
    quantize: Quantization = "none"
    """nf4 merges into the dequantized 4-bit weights. By default as the adapter was trained."""


class CancelRequest(Request):
    task_id: Text
    """The run to stop."""
    timeout: Annotated[float, Field(ge=0), Flag("SECONDS")] = 120.0
    """How long to wait for the run to finish its step and save."""
