"""Declares the arguments of the `optimize` operations, except those of `train`, which are in `launch/settings.py`.

The docstring of each field is its help text.
"""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from lora_ops.architectures.presets import PresetName
from lora_ops.choices import CONVERTER_TYPES, DType, FixedDataObjective, GgufType, Quantization
from lora_ops.launch.settings import (
    DEFAULT_REPLY_TOKENS,
    FUNCTION_HELP,
    Beta,
    Count,
    DataOptions,
    DeviceOptions,
    Epochs,
    Fraction,
    FunctionTimeout,
    HardwareOptions,
    MetricNames,
    ModelOptions,
    Rank,
    RemoteCodeOption,
    RolloutOptions,
    Seed,
    Size,
    StepOptions,
)
from lora_ops.memory.gpus import gpu_name
from mlkit_core.operation import Flag, OneOrMany, Repeatable, Request, Text, flag_name
from mlkit_core.spelling import flag


class LengthOptions(Request):
    """The options that decide, together with the data, how many steps a planned run takes."""

    epochs: Epochs = 1.0
    """Passes over the data."""
    max_steps: Count | None = None
    """The number of steps, whatever the epochs."""
    eval_fraction: Fraction | None = None
    """The fraction of data held out for validation."""


_USABLE_WITHOUT_DATA = {*ModelOptions.model_fields, "objective", "max_length"}
DATA_FIELDS = {*DataOptions.model_fields, *LengthOptions.model_fields} - _USABLE_WITHOUT_DATA
"""These fields of a plan mean something only if the plan is given data."""

_HIDDEN = Flag(for_commands=False, for_tools=False)
"""This marks a field that neither a command nor a tool offers, such as an inherited one that does not apply."""


class PlanRequest(LengthOptions, StepOptions, RolloutOptions, DeviceOptions, DataOptions):
    """The arguments of `optimize plan`."""

    adapter: Annotated[None, _HIDDEN] = None
    """A plan is for a new adapter."""
    model: Annotated[Text | None, Flag("PRESET|ID|DIR")] = None
    """A Hub id, a folder, or a preset such as LLAMA_3_70B_INSTRUCT or QWEN_2_5_CODER_32B. Only its config is read."""
    base_model_architecture: Annotated[PresetName | None, Flag(for_commands=False)] = None
    """A preset, in place of model. Presets work offline."""
    lora_rank: Annotated[Rank, Flag(name="--rank")] = 16
    """The LoRA rank, r."""
    dora: bool = False
    """Plan for DoRA, which runs on the general path."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """The sequence length in tokens, by default 2048 or the model's limit. With data, the longest row counts."""
    gpu: Annotated[Annotated[str, AfterValidator(gpu_name)] | None, Flag("NAME")] = None
    """Plan for this GPU, such as H100, A100-80GB, L40S, RTX4090 or T4. By default for this machine."""
    memory_limit: Size = None
    """Each device's memory, such as 24GiB, the runtime's overhead included. By default the GPU's, or what is free."""
    measure: bool = False
    """Also run real steps of mlkit and of the baseline on this machine. With data, that gives the run's time."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.model) == bool(self.base_model_architecture):
            raise ValueError(f"Give one model: a Hub id, a folder, or one of {', '.join(get_args(PresetName))}")
        given_data_fields = self.model_fields_set & DATA_FIELDS
        if given_data_fields and not self.data:
            raise ValueError(f"{flag(flag_name(min(given_data_fields)))} needs {flag('--data')}")
        if self.gpu and self.device == "cpu":
            raise ValueError(f"{flag('--gpu')} and {flag('--device', 'cpu')} exclude each other")
        return self


class SampledDataOptions(DataOptions):
    """The data options of the commands that do not train, and so need a seed only to sample rows."""

    seed: Seed = 0
    """The random seed for max_rows."""


class InspectRequest(RemoteCodeOption, SampledDataOptions):
    """The arguments of `optimize inspect`."""

    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """How many rows to show."""


class GenerationOptions(RemoteCodeOption, HardwareOptions, SampledDataOptions):
    """The options that `optimize predict` and `optimize eval` share."""

    max_tokens: Count = DEFAULT_REPLY_TOKENS
    """The most tokens in a generated reply."""
    samples: Annotated[int, Field(ge=1, le=4096)] = 1
    """The replies to generate for each prompt. More than one needs {--temperature}."""
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    """0 always takes the likeliest token; higher is more random."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
    seed: Seed = 0
    """The random seed for {--max-rows} and for drawing replies."""
    concurrency: Annotated[int, Field(ge=1, le=256), Flag(for_tools=False)] = 4
    """The requests that a registered endpoint is sent at a time."""

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        for name, is_given in ((flag("--samples"), self.samples > 1), (flag("--top-p"), self.top_p < 1)):
            if is_given and not self.temperature:
                raise ValueError(f"{name} needs a {flag('--temperature')} above 0, or every reply is the likeliest")
        return self


class PredictRequest(Repeatable, GenerationOptions):
    """The arguments of `optimize predict`."""

    objective: Annotated[Literal["auto"], _HIDDEN] = "auto"
    """Predicting has no loss to choose."""
    split_text: Annotated[bool, _HIDDEN] = False
    """Predicting never splits a prompt."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Treat a row as invalid if its prompt has this many tokens. By default the model's limit."""
    output: Annotated[Text, Flag("FILE")]
    """The JSONL file for the predictions. An interrupted run into it is continued."""
    overwrite: bool = False
    """Replace the file if it exists."""
    format: Literal["predictions", "messages"] = "predictions"
    """messages writes whole chats that {optimize train} reads, in which a reply that was cut is not trained on."""


class EvalRequest(GenerationOptions):
    """The arguments of `optimize eval`."""

    objective: Literal["auto", FixedDataObjective] = "auto"
    """The loss. auto means the adapter's if that suits the data, or else dpo for pairs and sft for other rows."""
    metrics: Annotated[MetricNames, Flag(name="--metric", command_help=FUNCTION_HELP)] = []
    """Also generate replies, and score them against the references."""
    compare: bool = False
    """Also measure the base model, and show replies that differ."""
    compare_with: Annotated[Text | None, Flag("DIR|ID|NAME")] = None
    """Also measure this other adapter or registered endpoint, in place of the base model."""
    check: Annotated[list[Text], OneOrMany, Flag("CONDITION")] = []
    """A condition such as "bleu>=50", or with compare "loss<baseline"."""
    beta: Beta = None
    """For preference pairs: the scale of the rewards. By default the adapter's, or 0.1."""
    output: Annotated[Text | None, Flag("FILE")] = None
    """Write each row's loss, replies and scores to this JSONL file."""
    overwrite: bool = False
    """Replace that file if it exists."""
    function_timeout: FunctionTimeout = 120.0
    """How long a metric function may take for one call."""
    store: Annotated[bool, Flag(negatable=True, for_tools=False)] = True
    """Store an adapter's figures with its run, under the data's name."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.compare and self.compare_with:
            raise ValueError(f"{flag('--compare')} and {flag('--compare-with')} exclude each other. Give one of them")
        if self.overwrite and not self.output:
            raise ValueError(f"{flag('--overwrite')} needs {flag('--output')}")
        return self


class MergeRequest(Repeatable, RemoteCodeOption, ModelOptions):
    """The arguments of `optimize merge`."""

    adapter: Annotated[Text, Flag("DIR|ID")]
    """The adapter to merge: its folder, or its run's id or name."""
    output: Annotated[Text, Flag("DIR")]
    """The folder for the merged model."""
    dtype: DType = "auto"
    """The dtype of the saved weights. auto is float32, because 16 bits round away much of a small update."""
    overwrite: bool = False
    """Write into a folder that is not empty."""
    quantize: Quantization = "none"
    """nf4 merges into the dequantized 4-bit weights. By default as the adapter was trained."""


class ExportRequest(Repeatable, RemoteCodeOption, ModelOptions):
    """The arguments of `optimize export`."""

    output: Annotated[Text, Flag("DIR|FILE")]
    """The folder for the files, or the name of the .gguf file."""
    format: Literal["gguf", "gguf-adapter"] = "gguf"
    """gguf is the merged model, with a Modelfile for Ollama. gguf-adapter is the adapter alone, for llama.cpp."""
    gguf_type: GgufType = "f16"
    """The type of the weights. The k-quants need llama-quantize."""
    overwrite: bool = False
    """Replace files that exist."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.format == "gguf-adapter" and self.gguf_type not in CONVERTER_TYPES:
            raise ValueError(f"An adapter's {flag('--gguf-type')} is one of {', '.join(CONVERTER_TYPES)}")
        return self


class CacheRequest(Request):
    """The arguments of `optimize cache`."""

    clear: bool = False
    """Remove all the weights that no run is using. They are converted again when a run needs them."""


class CancelRequest(Request):
    """The arguments of `optimize cancel`."""

    task_id: Text
    """The run to stop, by its id, its name or its ./FOLDER."""
    save: bool = False
    """End the run for good, with its best adapter so far, or its latest. A stopped or failed run can be saved too."""
    may_change_clearml: Annotated[bool, _HIDDEN] = True
    """An MCP server without the toolset manage sets this to false."""
    timeout: Annotated[float, Field(ge=0), Flag("SECONDS")] = 120.0
    """How long to wait for the run to finish its step and save."""
