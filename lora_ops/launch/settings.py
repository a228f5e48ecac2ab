"""Declares a training run's settings, in groups that the other `optimize` commands share.

The docstring of each field is its help text. `precedence.py` merges the sources that can give these settings.
"""

import codecs
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, WithJsonSchema, field_validator, model_validator

from lora_ops.architectures.lora import ALL_LINEAR
from lora_ops.choices import (
    Backend,
    Dashboard,
    DType,
    MemoryPolicy,
    MetricName,
    ObjectiveChoice,
    Quantization,
    StreamWeights,
    Thinking,
)
from lora_ops.evaluation.function_names import checked_score, rejoined_at_commas, short_name, with_distinct_names
from mlkit_core.operation import CommaSeparated, Flag, OneOrMany, Repeatable, Request, Text, flag_name
from mlkit_core.spelling import flag

DEFAULT_REPLY_TOKENS = 256
FUNCTION_HELP = "For your own function, with the signature of TRL's rewards, give FILE.py:FUNCTION in place of a name."
_METRICS = get_args(MetricName)
_OWN_FIGURES = {
    *("loss", "eval_loss", "final_loss", "perplexity", "best_step", "reward_accuracy", "reward_margin"),
    *("reward", "kl", "entropy", "reply_tokens", "cut_fraction", "equal_reward_fraction"),
}
"""A metric is reported beside these."""


def _not_named_as_figures(scores: list[str]) -> list[str]:
    for name in map(short_name, scores):
        if name in _OWN_FIGURES:
            raise ValueError(f"mlkit reports a figure of its own as {name}. Rename the function")
    return scores


def _known_encoding(name: str) -> str:
    """Return Python's canonical name for a text encoding. Codecs that are not for text, such as hex, are refused."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("It is not a text encoding, such as cp1250") from None
    return codecs.lookup(name).name


def _known_device(name: str) -> str:
    is_numbered_gpu = name.startswith("cuda:") and name.removeprefix("cuda:").isdecimal()
    if name not in ("auto", "cpu", "cuda") and not is_numbered_gpu:
        raise ValueError("Choose auto, cpu, cuda or cuda:N")
    return name


def _unwrap_single_source(value: Any) -> Any:
    """Turn a list of one source into that source, so that it stays a string in settings files and for tools."""
    if isinstance(value, list | tuple) and len(value) == 1:
        return value[0]
    return value


def _reads_standard_input(sources: str | list[str] | None) -> bool:
    if isinstance(sources, list):
        return "-" in sources
    return sources == "-"


Names = Annotated[list[str], CommaSeparated]
Count = Annotated[int, Field(ge=1, le=2**31)]
Epochs = Annotated[float, Field(gt=0, le=1e6)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Switch = Annotated[bool, Flag(negatable=True)]
Device = Annotated[str, AfterValidator(_known_device), Flag("auto|cpu|cuda[:N]")]
Rank = Annotated[int, Field(ge=1, le=4096)]
Beta = Annotated[float, Field(gt=0, le=1e3)] | None
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Sources = Annotated[Text | Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(_unwrap_single_source)]
# The schema lists only the metrics, because a tool's argument cannot name a function.
_ScoreName = Annotated[str, AfterValidator(checked_score), WithJsonSchema({"type": "string", "enum": [*_METRICS]})]
ScoreNames = Annotated[
    list[_ScoreName], BeforeValidator(rejoined_at_commas), CommaSeparated, AfterValidator(with_distinct_names)
]
MetricNames = Annotated[ScoreNames, AfterValidator(_not_named_as_figures)]
FunctionTimeout = Annotated[float, Field(gt=0, le=1e6), Flag("SECONDS", for_tools=False)]
Size = Annotated[Annotated[ByteSize, Field(gt=0)] | None, Flag("SIZE")]


_IMPLIED_OBJECTIVES = {"reward": "grpo", "teacher": "distill"}


class ModelOptions(Request):
    """The options that name a base model and an adapter."""

    model: Annotated[Text | None, Flag("ID|DIR")] = None
    """The base model: a Hub id, a folder or a registered name. By default the adapter's."""
    adapter: Annotated[Text | None, Flag("DIR|ID")] = None
    """An adapter's folder, or its run's id or name."""
    revision: Annotated[Text | None, Flag("REF")] = None
    """The Hub revision. By default the adapter's, or main."""


class RemoteCodeOption(Request):
    """The option that lets a model's own code run. Only a flag can give it."""

    trust_remote_code: Annotated[bool, Flag(for_tools=False)] = False
    """Run the Python code that comes with the model. Never read from a settings file."""


class ObjectiveOption(Request):
    """The option that chooses the loss."""

    objective: ObjectiveChoice = "auto"
    """The loss. auto means dpo for pairs, and otherwise sft, which learns a pair's chosen reply. grpo and distill
    read only the prompts, and train on the model's own replies."""


ImageSize = Annotated[Annotated[int, Field(ge=16, le=16_384)] | None, Flag("PIXELS")]


class DataOptions(ObjectiveOption, ModelOptions):
    """The options that say which rows are read, and how they are tokenized."""

    data: Annotated[Sources, Flag("FILE", command_help="Use - for standard input.")] = None
    """A JSONL, JSON, CSV, Parquet, Excel or text file, a folder, a Hub dataset as OWNER/NAME[:SUBSET][@SPLIT], or
    clearml://ID."""
    prompt_column: Annotated[Text | None, Flag("NAME")] = None
    """The prompt's column, if its name is unusual."""
    response_column: Annotated[Text | None, Flag("NAME")] = None
    """The reply's column, if its name is unusual."""
    encoding: Annotated[Annotated[str, AfterValidator(_known_encoding)] | None, Flag("NAME")] = None
    """The text encoding. Detected by default."""
    skip_invalid: Switch = False
    """Skip and count broken rows instead of stopping."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The maximum sequence length in tokens; longer rows are truncated. By default 2048, or the model's lower limit.
    For grpo and distill it limits the prompt."""
    split_text: Switch = False
    """Split long plain text instead of truncating it."""
    max_rows: Count | None = None
    """Use a seeded sample of this many rows."""
    system: Text | None = None
    """The system prompt for rows that have none. By default the adapter's."""
    thinking: Thinking = "auto"
    """The thinking mode. off drops reasoning. auto follows the adapter, or else the data."""
    chat_template: Annotated[Text | None, Flag("FILE")] = None
    """A Jinja template to replace the model's."""
    image_size: ImageSize = None
    """Reduce images to this longest side, in pixels, for fewer tokens. By default the adapter's."""

    @field_validator("data")
    @classmethod
    def _reads_standard_input_once(cls, data: str | list[str] | None) -> str | list[str] | None:
        if isinstance(data, list) and data.count("-") > 1:
            raise ValueError("Standard input can be read only once")
        return data


class DeviceOptions(Request):
    """The options that say where a model's weights are held, and in which precision."""

    device: Device = "auto"
    """Where to compute. auto takes a GPU if there is one."""
    dtype: DType = "auto"
    """The compute dtype; the adapter stays float32. auto is bfloat16 if supported, else float16 if safe, or float32."""
    weight_dtype: DType = "auto"
    """The frozen weights' dtype. auto follows dtype; if both are auto, 16-bit weights are kept."""
    quantize: Quantization = "none"
    """nf4 holds the frozen weights in 4 bits (QLoRA). The default is the adapter's or model's."""
    stream_weights: StreamWeights = "auto"
    """Read the frozen weights a layer at a time. auto does so for a model larger than memory."""


class HardwareOptions(DeviceOptions):
    """The device options, and the choice of kernels for the commands that run a model."""

    backend: Backend = "auto"
    """The kernels. auto means triton on a GPU and native (C) on a CPU, or torch if those are missing."""


class StepOptions(Request):
    """The options that decide a step's memory, which `plan` and `train` share."""

    targets: Annotated[Names, Field(min_length=1), Flag("NAMES")] = [ALL_LINEAR]
    """The LoRA target modules, such as q_proj,v_proj. For a MoE model, experts names every expert's matrices."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """LoRA dropout: the probability of dropping each of the adapter's inputs."""
    batch_size: Count = 8
    """The global batch size: rows or prompts per optimizer step, over all GPUs. Gradient accumulation is automatic."""
    memory: MemoryPolicy = "auto"
    """Gradient checkpointing. keep turns it off and is the fastest; recompute turns it on; offload also moves the
    saved activations off the device; auto takes the fastest that fits."""
    nproc: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of GPUs for data-parallel, multi-GPU training, with one process each."""
    shard: Switch = False
    """Shard the frozen weights over those GPUs, with FSDP2."""


class RolloutOptions(ObjectiveOption):
    """The options for training on the model's own replies that `plan` and `train` share."""

    reward: Annotated[ScoreNames, Flag(command_help=FUNCTION_HELP)] = []
    """Train with grpo, on this metric of the model's own replies."""
    teacher: Annotated[Text | None, Flag("ID|DIR")] = None
    """Train with distill, from this model or adapter. It needs the model's vocabulary, and may be the base model."""
    teacher_quantize: Quantization | None = None
    """nf4 holds the teacher in 4 bits. By default as its adapter was trained, or for the base model as the student."""
    teacher_stream_weights: StreamWeights = "auto"
    """Read the teacher's weights a layer at a time. auto does so if they do not fit beside the student."""
    group_size: Annotated[int, Field(ge=1, le=4096)] = 8
    """The replies that grpo and distill sample for each prompt."""
    max_tokens: Annotated[int, Field(ge=1, le=2**20)] = DEFAULT_REPLY_TOKENS
    """The most tokens in a sampled reply."""

    @model_validator(mode="before")
    @classmethod
    def _implies_objective(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("objective", "auto") == "auto":
            for name, objective in _IMPLIED_OBJECTIVES.items():
                if given.get(name):
                    return given | {"objective": objective}
        return given

    @model_validator(mode="after")
    def _check_rollout_options(self) -> Self:
        if self.reward and self.teacher:
            raise ValueError(f"{flag('--reward')} and {flag('--teacher')} exclude each other. Give one of them")
        for name, objective in _IMPLIED_OBJECTIVES.items():
            if getattr(self, name) and self.objective != objective:
                raise ValueError(f"{flag(flag_name(name))} is for {objective}, but the objective is {self.objective}")
        if self.objective == "grpo" and self.group_size < 2:
            raise ValueError(f"grpo compares a prompt's replies, so it needs a {flag('--group-size')} of at least 2")
        if getattr(self, "shard", False) and self.objective in _IMPLIED_OBJECTIVES.values():
            raise ValueError(
                f"{self.objective} needs whole weights to sample, so it cannot go with {flag('--shard')}. "
                f"To save memory, use {flag('--quantize', 'nf4')} or {flag('--stream-weights', 'on')}"
            )
        return self


class TrainSettings(HardwareOptions, StepOptions, RolloutOptions, DataOptions):
    """The settings that define a run. They are saved beside its adapter, in a file that can repeat the run."""

    rank: Rank = 16
    """The LoRA rank, r."""
    alpha: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """LoRA alpha: the update is scaled by alpha/rank. By default twice the rank."""
    rslora: Switch = False
    """Scale by alpha/sqrt(rank) instead (rank-stabilized LoRA)."""
    dora: Switch = False
    """Also learn each weight's magnitude (DoRA). Runs on the slower general path."""

    train_tokens: Annotated[list[Text], OneOrMany, Flag("TOKEN")] = []
    """Also train this token's rows of the embeddings and the head, as a base model's unused chat tokens need."""

    lr: Annotated[float, Field(gt=0, le=1e6)] = 2e-4
    """AdamW's peak learning rate. With dpo, orpo or simpo the default is 2e-5."""
    beta: Annotated[float, Field(ge=0, le=1e3)] | None = None
    """For dpo and simpo the scale of the rewards, and for orpo the weight of the odds ratio, by default 0.1. For grpo
    the weight of the KL divergence from the model before training, by default 0."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """The temperature at which grpo and distill sample."""
    reward_weights: Annotated[list[Annotated[float, Field(ge=-1e6, le=1e6)]], CommaSeparated, Flag("NUMBERS")] = []
    """A weight for each reward, in their order. By default 1."""
    scale_rewards: Switch = True
    """Divide grpo's advantages by their group's standard deviation."""
    skip_cut_replies: Switch = False
    """Leave sampled replies that reach {--max-tokens} out of the loss."""
    function_timeout: FunctionTimeout = 120.0
    """How long a reward or metric function may take for one call."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate schedule after the warmup."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The warmup ratio: the fraction of steps over which the learning rate rises."""
    weight_decay: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    epochs: Epochs = 1.0
    """Passes over the data."""
    max_steps: Count | None = None
    """Take exactly this many optimizer steps, whatever the epochs."""
    seed: Seed = 0
    """The seed for the adapter's initialization, shuffling, dropout, max_rows and the validation split."""

    eval_data: Annotated[Sources, Flag("FILE")] = None
    """Validation data. The adapter that does best on it is the one saved."""
    eval_fraction: Fraction | None = None
    """Hold out this fraction of the data for validation instead. Rows with the same prompt stay together."""
    eval_every: Count | None = None
    """Steps between validations. By default one epoch. Step 0 and the last step are always validated."""
    eval_metric: Annotated[MetricNames, Flag(command_help=FUNCTION_HELP)] = []
    """Also score generated replies at each validation. The first metric picks the adapter."""
    patience: Count | None = None
    """Stop early, after this many validations without improvement."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default one is written every five minutes."""
    keep_checkpoints: Annotated[int, Field(ge=0, le=2**31), Flag("N")] = 0
    """Keep the last N checkpoints, the last step included, as adapters in OUTPUT/checkpoint-STEP."""

    memory_limit: Size = None
    """The most tensor memory to use on each device, weights included, such as 24GiB. By default what is free."""

    name: Text | None = None
    """The run's name. By default the output folder's."""
    project: Text = "mlkit"
    """The project that the run is filed under."""
    tag: Names = Field(default_factory=list)
    """A tag for the run."""
    track: Switch = True
    """Mirror the run to ClearML, if that is configured."""
    report_to: Annotated[list[Dashboard], CommaSeparated, Flag("tensorboard|wandb")] = []
    """Also send the curves to this dashboard. TensorBoard's files go to OUTPUT/tensorboard."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.eval_data and self.eval_fraction:
            raise ValueError(
                f"{flag('--eval-data')} and {flag('--eval-fraction')} exclude each other. Give one of them"
            )
        if self.eval_metric and self.shard:
            raise ValueError(f"{flag('--eval-metric')} needs whole weights, so it cannot go with {flag('--shard')}")
        if _reads_standard_input(self.data) and _reads_standard_input(self.eval_data):
            raise ValueError(f"Only one of {flag('--data')} and {flag('--eval-data')} can read standard input")
        return self


class TrainRequest(Repeatable, RemoteCodeOption, TrainSettings):
    """The arguments of `optimize train`: a run's settings, and the options that say where and how to start it."""

    output: Annotated[Text | None, Flag("DIR")] = None
    """The folder for the adapter and its checkpoint. By default adapters/TASK_ID."""
    config: Annotated[Text | None, Flag("FILE", for_tools=False)] = None
    """A TOML or YAML file of these settings. Flags take precedence."""
    plan: Annotated[Text | None, Flag("ID")] = None
    """Take the settings of a plan, by its optimization_run_id. Those given here take precedence."""
    overwrite: bool = False
    """Train into a folder that is not empty. An adapter in it is replaced only once the new one is finished."""
    resume: bool = False
    """Continue the unfinished run in the output folder, with its settings."""
    only_save: Annotated[bool, Flag(for_commands=False, for_tools=False)] = False
    """`optimize cancel` sets this, to finish a stopped run with no further step and without running its functions."""
    detach: Annotated[bool, Flag(for_tools=False)] = False
    """Return the task id at once, and train in the background."""
    queue: Annotated[Annotated[int, Field(ge=1, le=64)] | None, Flag(for_tools=False)] = None
    """Wait in a local queue that trains at most this many runs at once. Runs started by an MCP tool share it."""
    clearml_queue: Annotated[Text | None, Flag("NAME", toolset="manage")] = None
    """Train on a ClearML agent that listens to this queue. Local data is uploaded as a Dataset."""
    docker: Annotated[Text | None, Flag("IMAGE", for_tools=False)] = None
    """The Docker image in which an agent in Docker mode, or on Kubernetes, runs the job."""
    shared_folder: Annotated[list[Text], OneOrMany, Flag("DIR", toolset="manage")] = []
    """A folder that the workers have too. A model, adapter or data in it is passed on by its path."""
