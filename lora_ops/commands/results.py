"""Declares what the `optimize` operations return, except `train`, whose result is in `launch/results.py`.

The docstring of each field is its help text. The keys of a result's JSON follow its base classes from last to first.
"""

from datetime import datetime
from typing import Literal

from pydantic import computed_field

from clearml_ops.domain.conditions import Verdict
from lora_ops.choices import Baseline, EnginePath, GgufType, PolicyName, Quantization
from lora_ops.launch.results import DataCounts, ExecutionReport, PreferenceFigures, RunState, SampleReply
from mlkit_core.operation import Result


class RowNote(Result):
    """A row that was skipped or truncated."""

    row: str
    """Where the row is, such as "line 12"."""
    kind: Literal["invalid", "nothing_to_learn", "truncated"]
    """What happened to the row. Truncated rows are still trained on."""
    reason: str
    """The reason why the row was skipped or truncated."""


class CancelResult(RunState):
    """The state of a run that was asked to stop."""

    step: int
    """The steps that the run has taken."""
    reason: str | None
    """Why the run ended, and what to do next."""
    adapter: str | None = None
    """The adapter of a run that has completed: its folder, or for a job its task's id."""
    warnings: list[str] = []
    """The warnings of this command, and those of the run if it was asked to save."""


class _EvalLoss(Result):
    """The loss that `optimize eval` measured, and what it was measured on."""

    loss: float | None
    """Cross-entropy per supervised token, in nats, or a preference objective's loss per pair; null without
    replies."""
    perplexity: float | None
    """The perplexity, exp(loss). It is null for pairs, or if it overflows."""
    supervised_tokens: int
    """The tokens that the loss covers."""
    rows: int
    """The rows that were evaluated."""
    model: str
    """The base model."""
    adapter: str | None
    """The adapter's folder."""


class WorstRow(Result):
    """One of the rows on which the model does worst. Its texts are shortened."""

    row: str
    """Where the row is in the data."""
    loss: float | None
    """The row's own loss."""
    scores: dict[str, float | None]
    """The scores of its worst reply."""
    prompt: str
    """The prompt's last message."""
    reference: str | None
    """The reply that the data gives."""
    reply: str | None
    """The model's worst reply, if any was generated."""
    images: list[str | None] = []
    """The paths of the row's images."""


class OtherAdapterScores(Result):
    """What was measured of the adapter or the endpoint that {--compare-with} names."""

    adapter: str | None
    """Its folder."""
    model: str
    """The base model that it was measured on, or the endpoint."""
    quantize: Quantization | None
    """Whether that model's weights were held in 4 bits."""
    loss: float | None
    """Its loss."""
    metrics: dict[str, float]
    """Its scores."""
    intervals: dict[str, list[float]]
    """Their 95% confidence intervals."""
    pass_at_k: dict[str, dict[str, float]]
    """Its pass@k."""
    cut_replies: int | None
    """Its replies that reached the token limit."""


class Difference(Result):
    """The adapter's figure minus the other model's, on the same rows."""

    value: float
    """The difference."""
    interval: list[float]
    """Its 95% confidence interval, from resampling the rows in pairs."""


class _EvalScores(Result):
    """The scores of generated replies, the comparison with the base model, and the outcome of the checks."""

    metrics: dict[str, float]
    """Each metric's score: bleu and chrf from 0 to 100, the others from 0 to 1."""
    intervals: dict[str, list[float]]
    """Each score's 95% confidence interval."""
    pass_at_k: dict[str, dict[str, float]] = {}
    """With {--samples}, for each metric that finds a reply right or wrong: by k, the chance that one of k is right."""
    replies: int | None
    """The replies that were generated: one for each distinct prompt and sample."""
    cut_replies: int | None
    """The replies that reached the token limit."""
    base_loss: float | None = None
    """The base model's loss, if {--compare} was given."""
    base_metrics: dict[str, float] | None = None
    """The base model's scores."""
    base_intervals: dict[str, list[float]] | None = None
    """The confidence intervals of the base model's scores."""
    base_cut_replies: int | None = None
    """The base model's replies that reached the token limit."""
    base_pass_at_k: dict[str, dict[str, float]] | None = None
    """The base model's pass@k."""
    compared_with: OtherAdapterScores | None = None
    """The other adapter's figures, if {--compare-with} was given."""
    differences: dict[str, Difference] = {}
    """The paired difference in the loss and in each metric, from the base model or from the other adapter."""
    samples: list[SampleReply]
    """The first few replies. In a comparison, these are the first that differ from the other model's."""
    worst_rows: list[WorstRow] = []
    """The rows with the lowest score on the first metric, or else with the highest loss."""
    output: str | None = None
    """The file with each row's loss, replies and scores."""
    task_id: str | None = None
    """The run that the figures were stored with."""
    stored_as: str | None = None
    """Their name there, as in NAME/loss."""
    passed: bool | None
    """Whether every check holds. The exit code is 6 if not."""
    checks: list[Verdict]
    """Each condition's outcome."""


class EvalResult(DataCounts, ExecutionReport, PreferenceFigures, _EvalScores, _EvalLoss):
    """The loss and the scores of a model on some data."""

    def exit_code(self) -> int:
        """Return 6 if a check failed, and otherwise 0."""
        return 6 if self.passed is False else 0


class PredictResult(Result):
    """A summary of the predictions that were written."""

    output: str
    """The file. A line is a chat with {--format messages}. Otherwise it has row, prompt, prediction, finish_reason,
    sample and references, and any id, images, reference, tool_calls, reasoning and columns."""
    rows: int
    """The number of lines in the file."""
    cut_replies: int
    """The replies that reached the token limit. With {--format messages}, all that are not to be trained on."""
    skipped_rows: int
    """The invalid rows, which have no line in the file."""
    model: str
    """The base model."""
    adapter: str | None
    """The adapter's folder."""
    device: str
    """The device that did the work, or an endpoint's address."""
    dtype: str | None = None
    """The compute dtype; null for an endpoint."""
    quantize: Quantization | None = None
    """Whether the layers' weights were held in 4 bits."""
    streamed_layers: int = 0
    """The layers whose frozen weights were read again for every token, and not held on the device."""
    thinking: Literal["on", "off"] | None
    """The thinking mode that chats were rendered in; null for plain text."""
    warnings: list[str]
    """The warnings, such as what mlkit guessed, rewrote or left out."""


class ExportResult(Result):
    """The files of an exported model."""

    files: list[str]
    """The GGUF, then its Modelfile or an adapter's chat template, and then any projector for images."""
    format: Literal["gguf", "gguf-adapter"]
    """What the GGUF holds."""
    gguf_type: GgufType
    """The type of the GGUF's weights."""
    size_bytes: int
    """The size of the GGUF."""
    model: str
    """The base model."""
    warnings: list[str]
    """What differs from how the adapter was trained."""


class MergeResult(Result):
    """A base model with an adapter merged into it."""

    output: str
    """The merged model's folder."""
    model: str
    """The base model."""
    dtype: str
    """The dtype of the saved weights."""
    untied_embeddings: bool
    """Whether the head was given weights of its own, because the adapter changes it or the embeddings alone."""
    quantize: Quantization = "none"
    """This is nf4 if the adapter was merged into the values of the 4-bit weights."""
    warnings: list[str] = []
    """What differs from how the adapter was trained."""


class CachedWeights(Result):
    """One model's converted weights in the cache."""

    model: str | None
    """The model that the weights were converted from."""
    form: str | None
    """What they were converted to: nf4, or the dtype that MXFP4 weights were dequantized to."""
    size_bytes: int
    """Their size on disk."""
    last_used: datetime
    """When a run last loaded them."""
    in_use: bool
    """Whether a run is using them now."""
    complete: bool
    """Whether the conversion has finished. It is false during the conversion, or if that was interrupted."""
    folder: str
    """The folder that holds them."""


class CacheResult(Result):
    """The content of the cache of converted weights."""

    folder: str
    """The cache's folder."""
    items: list[CachedWeights]
    """What the cache holds now."""
    removed: list[CachedWeights]
    """What was cleared."""
    warnings: list[str]
    """What could not be cleared."""


class Segment(Result):
    """A stretch of a sequence that the loss covers either wholly or not at all."""

    text: str
    """A stretch of the rendered row."""
    supervised: bool
    """Whether the loss covers it."""


class SampleImage(Result):
    """One image of a sequence."""

    path: str | None
    """Its path as the row gives it; null if the row holds the image itself."""
    width: int
    """Its width in pixels, before {--image-size}."""
    height: int
    """Its height."""
    tokens: int
    """The tokens that it takes, with the model's markup."""


class Sample(Result):
    """One sequence of the data, as training would see it."""

    row: str
    """Where the row is."""
    reply: Literal["chosen", "rejected"] | None = None
    """In a preference pair, which reply this is."""
    tokens: int
    """The sequence's length in tokens."""
    supervised_text: str
    """The text that the loss covers."""
    segments: list[Segment]
    """The whole sequence as the model sees it."""
    images: list[SampleImage] = []
    """The sequence's images."""


class LengthBin(Result):
    """One bin of a histogram of sequence lengths."""

    min_tokens: int
    """The bin's lowest length."""
    max_tokens: int
    """The bin's highest length."""
    rows: int
    """The number of sequences in the bin."""


class _DataSummary(Result):
    """The format and the size of the data."""

    format: str
    """The rows' format: messages, sharegpt, alpaca, prompt_completion, question_answer, preference, columns or text.
    Several are joined by +."""
    container: str
    """The files' type: jsonl, json, csv, tsv, parquet, xlsx, text or hub. Several are joined by +."""
    rows: int
    """The rows that would be trained on."""
    sequences: int
    """The token sequences of those rows. A chat has several if the chat template rewrites its earlier turns."""
    tokens: int
    """The tokens in those sequences, after truncation."""
    supervised_tokens: int
    """The tokens that the loss covers."""
    max_length: int
    """The maximum sequence length."""
    images: int | None = None
    """The distinct images, if there are any."""


class InspectResult(DataCounts, _DataSummary):
    """A description of the data as training would see it."""

    row_notes: list[RowNote]
    """The first 100 skipped or truncated rows of each kind."""
    lengths: list[LengthBin]
    """A histogram of the sequences' lengths, after truncation."""
    samples: list[Sample]
    """Each sequence of the first rows."""


class MemoryParts(Result):
    """An estimated peak of memory, split by what holds it."""

    weights: int
    """Bytes of the frozen weights on the device, with the buffers of any that are streamed."""
    adapter: int
    """Bytes of the adapter."""
    optimizer: int
    """Bytes of the adapter's gradients and AdamW's moments."""
    activations: int
    """Bytes saved for the backward pass, and the layers' working memory where it exceeds the loss's."""
    loss: int
    """Bytes of the loss's working memory."""
    total: int
    """The sum of the parts, which is the peak."""


class Measurement(Result):
    """The memory and the time of real steps, for mlkit and for the baseline."""

    device: str
    """Where the steps ran."""
    dtype: str
    """The compute dtype of the steps."""
    layers_run: int
    """The most layers that ran at once. If the model has more, the measurements are extrapolated."""
    layers: int
    """The model's layers."""
    peak_bytes: int
    """mlkit's peak of tensor memory, with weights and optimizer."""
    baseline_peak_bytes: int
    """The baseline's peak of tensor memory."""
    step_seconds: float
    """mlkit's time for one forward and backward pass."""
    baseline_step_seconds: float
    """The baseline's time for one forward and backward pass."""
    gradient_error: float
    """The error of mlkit's gradients relative to plain PEFT in float64, on 64 tokens through one or two layers."""


class StreamingEstimate(Result):
    """An estimate of what streaming the frozen weights costs."""

    read_bytes_per_step: int
    """The bytes of frozen weights that one device reads in an optimizer step."""
    tokens_per_step: int
    """The tokens that the device gets in such a step, if every row has the full length."""
    waves_per_step: int
    """How many times a step goes through the layers. It is 1 unless memory cannot hold all its tokens at once."""
    tokens_to_hide_disk_reads: int
    """The fewest tokens in a step for which computing takes longer than reading the weights from disk."""
    tokens_to_hide_host_reads: int | None
    """The same threshold for weights that a GPU reads from its host's pinned memory. It is null on a CPU."""
    host_bytes_to_pin: int | None
    """The pinned memory that the host needs to hold the weights. It is null on a CPU."""
    assumptions: str
    """The hardware speeds that these estimates assume."""


class PlanResult(Result):
    """An estimate of the memory that a run needs, and of whether it fits."""

    optimization_run_id: str
    """The plan's id, which {optimize train} takes as {--plan}."""
    model: str
    """The model's Hub id or folder."""
    lora_rank: int
    """The adapter's rank."""
    parameters: int
    """The number of parameters in the base model."""
    trainable_parameters: int
    """The number of parameters in the adapter."""
    adapted_modules: list[str]
    """The matrices that the adapter adapts, by their path within a layer."""
    device: str
    """The device that the plan is for. All amounts of memory are for one device."""
    nproc: int
    """The number of devices."""
    shard: bool
    """Whether the frozen weights are sharded over the devices."""
    dtype: str
    """The compute dtype."""
    weight_dtype: str
    """The dtype of the frozen weights, apart from the quantized ones."""
    quantize: Quantization
    """Whether the layers' weights are in 4 bits."""
    max_length: int
    """The sequence length in tokens."""
    rows_per_pass: int
    """The rows in a micro-batch. The baselines are given as many."""
    path: EnginePath
    """fused: hand-derived layers. general: the model's layers with mlkit's loss. stock: the model's own forward."""
    path_reason: str
    """The reason why that path was chosen."""
    autograd_blocks: list[str]
    """Empty, since no module of the fused path runs under autograd."""
    memory: PolicyName
    """The fastest gradient checkpointing policy that fits, or else the smallest. mixed recomputes only some layers."""
    kept_layers: int
    """The layers that are not recomputed."""
    streamed_layers: int = 0
    """The layers whose frozen weights are read again for every pass, and not held on the device."""
    streaming: StreamingEstimate | None = None
    """What streaming costs, if any layer is streamed."""
    basis: Literal["estimated", "measured", "extrapolated"]
    """Where peak_bytes and baseline_peak_bytes come from. All other amounts are estimates."""
    peak_bytes: int
    """The peak of tensor memory on the device, weights included."""
    overhead_bytes: int
    """An allowance for the runtime and for fragmentation."""
    budget_bytes: int
    """The device's memory."""
    offloaded_bytes: int
    """The bytes that are held off the device: in the host's memory for a GPU, or on disk for a CPU."""
    fits: bool
    """Whether the peak and the overhead are within the budget."""
    max_sequence_length: int
    """The longest sequence that fits. This assumes offloading unless a policy is given, and streamed weights only if
    this plan streams. The model's own limit may be lower."""
    baseline: Baseline
    """What the saving is measured against: PEFT with gradient checkpointing, or without it if mlkit uses none."""
    baseline_peak_bytes: int
    """The baseline's peak."""
    parts: dict[Literal["mlkit"] | Baseline, MemoryParts]
    """The estimated peak by part, for mlkit and both baselines. It leaves out sampling and the teacher."""
    sampling_bytes: int | None = None
    """What grpo and distill take to sample and score replies, in turns with the activations and the loss."""
    teacher_bytes: int | None = None
    """The weights that the teacher keeps on the device."""
    teacher_streamed_layers: int | None = None
    """The teacher's layers that are streamed."""
    would_fit_with: list[str]
    """If the run does not fit, each of these changes would make it fit."""
    rows: int | None = None
    """The rows to train on, if {--data} was given."""
    steps: int | None = None
    """The run's optimizer steps."""
    tokens: int | None = None
    """The run's tokens, over all epochs. Sampled replies count at their greatest length."""
    median_length: int | None = None
    """The median length of the data's sequences. With data, max_length is the length of the longest."""
    estimated_seconds: float | None = None
    """The run's time on this machine, estimated from its first steps, without loading and validation. It needs
    {--data} and {--measure}."""
    measurement: Measurement | None = None
    """The measurements of real steps on random weights, if {--measure} was given."""
    warnings: list[str]
    """What the estimates do not cover."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def vram_peak_memory_savings_pct(self) -> float:
        """How far peak_bytes is below baseline_peak_bytes, in percent."""
        return round(100 * (1 - self.peak_bytes / self.baseline_peak_bytes), 1)
